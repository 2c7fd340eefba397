// Calls to the node that served this page.

const KEY = "hearth.v1.api-key";

export class KeyNeeded extends Error {}

export function setKey(key) {
  localStorage.setItem(KEY, key);
}

// The QR code carries the key after the #, which a browser never sends.
const keyInLink = new URLSearchParams(location.hash.slice(1)).get("key");
if (keyInLink) {
  setKey(keyInLink);
  history.replaceState(null, "", location.pathname);
}

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem(KEY) ?? ""}` };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The node does not answer. Check that it is still running.");
  });
  if (response.ok) return response;
  const { error } = await response.json();
  throw response.status === 401 ? new KeyNeeded(error.message) : new Error(error.message);
}

export async function get(path) {
  return (await request(path)).json();
}

export async function* answer(body, signal, warn) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const reader = (await request("/v1/chat/completions", options)).body.getReader();
  const decoder = new TextDecoder();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + decoder.decode(read.value, { stream: true })).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      if (chunk.warning) warn(chunk.warning);
      yield chunk.choices[0].delta.content ?? "";
    }
  }
  throw new Error("The answer was cut off. Check that the node is still running.");
}
