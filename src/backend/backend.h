/* A back end runs graphs on one kind of device. It owns the memory of weights, pages and states;
 * the engine decides what each page and state holds. One thread at a time uses a runner. */
#pragma once

#include "graph/graph.h"
#include "graph/step.h"

typedef struct backend backend;

typedef enum device_kind {
    DEVICE_CPU,
    DEVICE_INTEGRATED_GPU,
    DEVICE_DISCRETE_GPU,
    DEVICE_NPU,
    DEVICE_SOFTWARE, /* an emulation or an oracle, which runs only when it is named */
} device_kind;

typedef struct device {
    const backend *backend;
    char name[32]; /* what --device takes: "cpu", "vulkan:0", "openvino:gpu.1" */
    char description[128];
    char driver[128];
    char features[128]; /* the kernels that it can run, in a few words */
    device_kind kind;
    int index;                          /* the back end's own number for it */
    uint64_t memory_total, memory_free; /* bytes */
    bool shares_host_memory;
    void *context; /* for a device that stands for others: see backend/joint */
} device;

typedef ARRAY(device) device_list;

typedef struct backend_options {
    step_limits limits;
    int threads;                       /* 0 chooses */
    const char *isa;                   /* NULL for the best */
    const char *key_type, *value_type; /* NULL for the back end's default */
    const char *requantize;
    const char *const *properties; /* "KEY=VALUE", up to a NULL */
    uint64_t model_fingerprint;    /* changes with the file, for caches on disk; 0 for no caching */
    uint64_t memory;               /* the budget in bytes, or 0 for none */
    const stoker_observer *observer;
} backend_options;

/* The things that a back end holds for the engine, by number. */
typedef enum slot_kind {
    SLOT_FULL_PAGE = POOL_FULL,
    SLOT_WINDOW_PAGE = POOL_WINDOW,
    SLOT_STATE,
    SLOT_KINDS,
} slot_kind;

/* What a graph costs on a device, in bytes. */
typedef struct backend_footprint {
    uint64_t weights, scratch;
    uint64_t page[POOL_COUNT], state; /* each */
    uint64_t
        pageable_weights; /* the part of `weights` that can stay in the file if memory is short */
    bool commits_lazily;  /* pages and states cost nothing until they are first used */
    const char *key_type, *value_type;
    int threads;
    int default_context; /* if not 0, the most to take unless the user asks for more */
    int chunk_rows;      /* if not 0, a prompt chunk takes as long as the next multiple of this */
    uint64_t saved[SLOT_KINDS]; /* what `save` writes; 0 for a kind that the graph does not use */
    /* Saved bytes only go back to the same build, model, options, device and KV types. This is a
     * hash of anything else that their meaning depends on, or 0. */
    uint64_t saved_form;
} backend_footprint;

/* A graph loaded on a device. Each back end defines the struct that it points to. */
typedef void runner;

struct backend {
    const char *name;
    bool runs_stages; /* it heeds a step's `first_node` and `end_node` */

    /* Appends the devices found. A failure says why there are none, and what to install. `options`
     * may be NULL. */
    stoker_status (*probe)(const backend_options *options, device_list *devices,
                           stoker_error *error);

    /* May be NULL. What to install for a device that `probe` did not find, or NULL. */
    const char *(*advice)(const char *device_name);

    /* Accepts the whole graph and the options, or names what it lacks. Reads no weights, and does
     * not look at the numbers of pages and states. */
    stoker_status (*check)(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error);

    /* `model` outlives the runner. Reports the kernels that it chose to the observer. */
    stoker_status (*load)(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error);

    /* Blocks until the result is there. After STOKER_DEVICE the runner can only be freed. */
    stoker_status (*run)(runner *self, const step *rows, step_result *result, stoker_error *error);

    /* These take effect before the next step. */
    stoker_status (*copy_page)(runner *self, page_pool pool, int from, int to, stoker_error *error);
    stoker_status (*copy_state)(runner *self, int from, int to, stoker_error *error);

    /* Move one slot to and from host memory of any alignment, in the device's own form, where all
     * zeros is a valid content. No sequence is open on a slot that is restored. Without these two,
     * nothing is cached on disk. */
    stoker_status (*save)(runner *self, slot_kind kind, int slot, void *bytes, stoker_error *error);
    stoker_status (*restore)(runner *self, slot_kind kind, int slot, const void *bytes,
                             stoker_error *error);

    /* Convert one cache in a saved page, which is aligned, to and from the form that all back ends
     * share: f32 [kv_heads][PAGE_TOKENS][key, then value unless it is latent], as in the
     * interpreter. A saved state is always the interpreter's. Without these two, a device cannot
     * hand a prompt over to another or take one. Threads may convert different caches at once. */
    void (*unpack_cache)(runner *self, int cache, const void *page, float *plain);
    void (*pack_cache)(runner *self, int cache, const float *plain, void *page);

    void (*free)(runner *self);
};

extern const backend reference_backend; /* the f32 interpreter, as the device "reference" */
extern const backend cpu_backend;
extern const backend vulkan_backend;
extern const backend openvino_backend;

/* The back ends in this build, up to a NULL. */
extern const backend *const backends[];

/* Finds a device by name, probing only its own back end. "vulkan" is the best of its kind. */
stoker_status device_find(const char *name, const backend_options *options, device *found,
                          stoker_error *error);
