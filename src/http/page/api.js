// The daemon's API. Every URL is relative, so that the page works under a path prefix.

const TOKEN = `fleetup.token:${location.pathname}`;
const PATIENCE_MS = 20_000;

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN) ?? "",
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** @param {unknown} error */
export const isUnauthorized = (error) => error instanceof Refusal && error.status === 401;

/** @param {unknown} error */
export function explain(error) {
  if (isUnauthorized(error)) return "That token was refused.";
  return error instanceof Refusal ? error.message : "The daemon does not answer.";
}

/** @type {(path: string, init: RequestInit, bearer: string) => Promise<Response>} */
async function request(path, init, bearer) {
  // fetch would throw on these, which would read as a daemon that is down.
  if (/[^ -~]/.test(bearer)) throw new Refusal(401, "not a token");
  const headers = { ...init.headers, ...(bearer && { Authorization: `Bearer ${bearer}` }) };
  const signal = init.signal ?? AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`api/v1/${path}`, { ...init, headers, signal, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error ?? `The server answered ${response.status}.`);
}

/**
 * @template T
 * @param {string} path
 * @param {Record<string, string | number>} query whose empty values are left out
 * @returns {Promise<T>}
 */
export async function get(path, query = {}, bearer = token.get()) {
  const given = Object.entries(query).flatMap(([name, value]) => (value === "" ? [] : [[name, String(value)]]));
  return (await request(given.length ? `${path}?${new URLSearchParams(given)}` : path, {}, bearer)).json();
}

/** @type {(path: string, flags: object, bearer: string) => Promise<{message: string}>} */
export async function post(path, flags, bearer) {
  const init = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(flags) };
  return (await request(path, init, bearer)).json();
}

/**
 * Calls `cue` whenever events arrive, until the stream ends. EventSource cannot send a token.
 * @param {() => void} cue
 */
export async function follow(cue) {
  const silence = new AbortController();
  // The daemon speaks every 15 s, so a longer silence is a dead connection.
  const watch = () => setTimeout(() => silence.abort(), 45_000);
  let timer = watch();
  try {
    const reader = (await request("events/stream", { signal: silence.signal }, token.get())).body?.getReader();
    for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
      clearTimeout(timer);
      timer = watch();
      if (new TextDecoder().decode(chunk.value).includes("data:")) cue();
    }
  } finally {
    clearTimeout(timer);
  }
}
