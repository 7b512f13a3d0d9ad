// What the browser keeps.

interface Chat {
  id: string;
  changed: number;
  turns: Turn[];
}

interface Turn {
  question: string;
  reply: Reply;
}

interface Reply {
  model: string;
  content: string;
  reasoning: string;
  /** Why it is not whole, or empty. */
  note: string;
  thoughtSeconds?: number;
  timings?: Timings;
}

/** An empty string leaves the choice to the server or the system. */
type Settings = Record<"model" | "system" | "temperature" | "thinking" | "theme", string>;

// What the server sends.

interface ListedModel {
  id: string;
  status: { value: string };
}

type Timings = Record<"cache_n" | "prompt_n" | "predicted_n" | "predicted_per_second", number>;

interface Chunk {
  choices: {
    delta: { content?: string; reasoning_content?: string };
    finish_reason: string | null;
  }[];
  prompt_progress?: { total: number; processed: number };
  timings?: Timings;
}

interface TimedReply {
  prompt_tokens: number;
  cached_tokens: number;
  generated_tokens: number;
  prompt_speed: number;
  generation_speed: number;
}

interface LoadedStats {
  device: string;
  description: string;
  architecture: string;
  weight_type: string;
  parameters: number;
  context: number;
  healthy: boolean;
  running: number;
  waiting: number;
  weight_bytes: number;
  cache_bytes: number;
  cache_capacity: number;
  cache_active: number;
  cache_kept: number;
  prompt_tokens: number;
  cached_tokens: number;
}

interface Stats {
  loading: boolean;
  loaded: LoadedStats | null;
  replies: TimedReply[];
}

// The parts of libraries.js that the page uses.

interface MarkdownToken {
  type: string;
  raw: string;
  text?: string;
  tokens?: MarkdownToken[];
  depth?: number;
  lang?: string;
  href?: string;
  ordered?: boolean;
  start?: number;
  items?: MarkdownToken[];
  task?: boolean;
  checked?: boolean;
  header?: MarkdownToken[];
  rows?: MarkdownToken[][];
  align?: (string | null)[];
}

declare const marked: {
  defaults: object;
  use(extension: object): void;
  lexer(text: string, options: object): MarkdownToken[];
};

type PrismStream =
  | string
  | PrismStream[]
  | { type: string; alias?: string | string[]; content: PrismStream };

declare const Prism: {
  languages: Record<string, unknown>;
  tokenize(text: string, grammar: unknown): PrismStream;
};
