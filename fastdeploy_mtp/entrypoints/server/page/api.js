// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.
"use strict";

/** `kind` is "unreachable", "broken" for a reply that ends early, or "refused" by the server. */
class ApiError extends Error {
  constructor(kind, status = null, {message = "", code = null} = {}) {
    super(message);
    Object.assign(this, {kind, status, code});
  }
}

const api = {
  key: "",

  async call(path, body, signal) {
    const headers = {"Content-Type": "application/json"};
    // A header holds bytes, and fetch() throws at any wider character, and at NUL.
    const bytes = new TextEncoder().encode(this.key).filter(Boolean);
    const key = Array.from(bytes, byte => String.fromCharCode(byte)).join("");
    if (key) headers.Authorization = `Bearer ${key}`;
    const request = body ? {method: "POST", body: JSON.stringify(body)} : {};
    const response = await fetch(path, {...request, headers, signal}).catch(() => {
      throw new ApiError("unreachable");
    });
    if (response.ok) return response;
    const reply = await response.json().catch(() => null); // A proxy's errors are not JSON.
    throw new ApiError("refused", response.status, reply?.error ?? {});
  },

  async model() {
    return (await (await this.call("v1/models")).json()).data[0];
  },

  async cacheUse() {
    const metrics = await (await this.call("metrics")).text();
    const value = name => Number(metrics.match(`\nfastdeploy:${name}(?:\\{.*\\})? (.+)`)?.[1]);
    const capacity = value("kv_cache_capacity_tokens");
    return {capacity, used: Math.round(value("gpu_cache_usage_perc") * capacity)};
  },

  async leavesRoomToAnswer(messages, signal) {
    const counted = await (await this.call("tokenize", {messages}, signal)).json();
    return counted.count < counted.max_model_len;
  },

  /** Yields the chunks of an answer, and throws unless the last of them finishes it. */
  async *chat(request, signal) {
    const options = {stream_options: {continuous_usage_stats: true}, return_sources: true};
    const body = {...request, ...options, stream: true};
    let isFinished = false;
    for await (const data of eventsOf(await this.call("v1/chat/completions", body, signal))) {
      if (data === "[DONE]") continue;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError("refused", null, chunk.error);
      if (!chunk.choices.length) continue;
      isFinished ||= Boolean(chunk.choices[0].finish_reason);
      yield chunk;
    }
    if (!isFinished) throw new ApiError("broken");
  },
};

/** The data of server-sent events, which this server writes on one line each. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {done, value} = await reader.read().catch(() => ({done: true}));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
  }
}
