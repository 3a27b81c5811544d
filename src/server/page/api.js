// The server's own OpenAI routes. Paths are relative, so the page also works under a proxy's prefix.

export class KeyError extends Error {}

/**
 * @param {string} path
 * @param {string} key
 * @param {RequestInit} [init]
 * @returns {Promise<Response>}
 */
async function request(path, key, init = {}) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", "x-api-key": keyBytes };
  const response = await fetch(path, { ...init, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401) throw new KeyError("This server needs a key.");
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

/**
 * @param {string} key
 * @returns {Promise<{id: string, context_length: number}>}
 */
export async function describeModel(key) {
  return (await (await request("v1/models", key)).json()).data[0];
}

/**
 * Yields the chunks of a streamed Chat Completion.
 * @param {object} fields
 * @param {string} key
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* streamReply(fields, key, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true }, return_progress: true };
  const body = JSON.stringify({ ...fields, ...streaming });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ value: "", done: true }));
    if (done) throw new Error("The connection to the server was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
