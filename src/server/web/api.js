// Calls to the server that sent the page. Paths are relative, so a proxy may add a prefix.

const KEY = "stoker.key";

export class ServerError extends Error {
  /**
   * @param {string} message
   * @param {number} status of HTTP, or 0 if there is none
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function hasKey() {
  return sessionStorage.getItem(KEY) !== null;
}

/** @param {string} key */
export function setKey(key) {
  sessionStorage.setItem(KEY, key);
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function request(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (hasKey()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(KEY)}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("the server cannot be reached", 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => undefined);
  throw new ServerError(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

/** @returns {Promise<ListedModel[]>} */
export async function listModels() {
  return (await (await request("v1/models")).json()).data;
}

/**
 * @param {string} model
 * @returns {Promise<Stats>}
 */
export async function readStats(model) {
  return (await request(`stats?${new URLSearchParams({ model })}`)).json();
}

/**
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    body: JSON.stringify({ ...body, stream: true, return_progress: true }),
    signal,
  });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const piece = await reader?.read().catch(() => undefined);
    if (!piece || piece.done) throw new ServerError("the connection to the server was lost", 0);
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.message, 0);
      yield chunk;
    }
  }
}
