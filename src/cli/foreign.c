/* What to do instead of an option that llama.cpp has and this command does not. */
#include "cli/cli.h"

#include <fnmatch.h>

static const struct {
    const char *patterns[10];
    const char *advice;
} equivalents[] = {
    {{"-tb", "--threads-batch"}, "-t sets the threads for prompts too"},
    {{"-C", "-Cr", "-Cb", "-Crb", "--cpu-mask*", "--cpu-range*", "--cpu-strict*"},
     "threads keep to the fast cores; taskset chooses others"},
    {{"--numa"}, "start stoker under numactl"},
    {{"--prio*"}, "start stoker under nice"},
    {{"--mlock", "--*mmap", "-mmp", "-lm", "--load-mode", "-lzm", "--lazy-mode", "--*repack",
      "-nr"},
     "weights are always repacked into memory, and --memory sets the budget"},
    {{"-fit*", "--fit*", "-cram", "--cache-ram"}, "context and cache always fit --memory"},
    {{"-mg", "--main-gpu"}, "name the GPU, as in --device vulkan:1"},
    {{"-sm", "--split-mode"}, "a list such as --device vulkan:0,cpu splits the layers"},
    {{"-ot", "--override-tensor"}, "-cmoe and -ncmoe N keep experts on the CPU"},
    {{"-kvo", "-nkvo", "--*kv-offload"},
     "a layer's cache stays with it; -ctk q8_0 or -c saves memory"},
    {{"--rpc"}, "start stoker under mpirun to use several machines"},
    {{"--keep", "--*context-shift"}, "nothing is dropped from a full context; raise -c"},
    {{"--cache-reuse", "--*cache-prompt", "-kvu", "--*kv-unified*", "--swa-*", "-ctxcp",
      "--ctx-checkpoints", "-sps", "--slot-prompt-similarity"},
     "all requests share one prompt cache, which needs no tuning"},
    {{"--slot-save-path", "--prompt-cache*"}, "--disk-cache keeps prompts between runs"},
    {{"--rope-*", "--yarn-*", "--override-kv"}, "these values come from the model's file alone"},
    {{"--draft*", "--spec-*", "-ngld", "-hfd", "-lcs", "-lcd", "--lookup-cache-*"},
     "drafts are on and size themselves; -md adds a draft model, and --no-draft turns them off"},
    {{"--samplers", "--sampl*-seq", "--mirostat*", "--typical*", "--xtc-*", "--dynatemp-*",
      "--top-n*sigma", "--adaptive-*"},
     "the samplers are --temp, --top-k, --top-p and --min-p"},
    {{"--dry-*"}, "--repeat-penalty and --presence-penalty work against repetition"},
    {{"-jf", "--json-schema-file"}, "use --json-schema \"$(cat FILE)\""},
    {{"-r", "--reverse-prompt"}, "`stoker run --stop TEXT` ends an answer at a text"},
    {{"-i", "--interactive*", "-if", "-cnv", "--conversation", "-mli", "--multiline-input"},
     "`stoker chat` holds a conversation"},
    {{"-st", "--single-turn", "--no-display-prompt", "--simple-io"},
     "`stoker run` prints one answer and nothing else"},
    {{"--chat-template"}, "--chat-template-file takes a Jinja template"},
    {{"--chat-template-kwargs", "--reasoning-effort"},
     "use --reasoning on|off, or send chat_template_kwargs or reasoning_effort in a request"},
    {{"--reasoning-format"}, "thinking always comes apart from the answer"},
    {{"-hff", "--hf-file"}, "name the file by its type, as in -hf owner/name:Q4_K_M"},
    {{"-hft", "--hf-token"}, "set HF_TOKEN"},
    {{"-mu", "--model-url", "-dr", "--docker-repo"}, "use -hf REPO, or download it and use -m"},
    {{"--offline"}, "-hf works offline once the model is there"},
    {{"--log-*", "-lv", "--verbosity"}, "the log is standard error; -v and -q say more and less"},
    {{"--*warmup", "--*perf", "--*webui", "--no-ui", "--ui", "--*slots", "--props",
      "--threads-http", "-dt", "--defrag-thold"},
     "it is not needed; leave it out"},
    {{"--cors-*"}, "--cors ORIGIN lets a page call the server"},
    {{"--ssl-*", "--api-prefix"}, "put a reverse proxy in front of the server"},
    {{"--models-preset"}, "--models-dir offers a folder's models"},
    {{"--completion-bash"}, "`stoker completions bash` prints them"},
    {{"--lora*", "--control-vector*"}, "adapters are not supported; merge it into the model first"},
    {{"-mm", "--*mmproj*", "--image*"}, "stoker reads only text; leave it out"},
    {{"--embedding*", "--rerank*", "--pooling"}, "stoker only generates text"},
};

const char *foreign_option_advice(const char *name) {
    for (size_t i = 0; i < COUNT_OF(equivalents); i++)
        for (size_t k = 0; k < COUNT_OF(equivalents[i].patterns); k++)
            if (equivalents[i].patterns[k] && fnmatch(equivalents[i].patterns[k], name, 0) == 0)
                return equivalents[i].advice;
    return NULL;
}
