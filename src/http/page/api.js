// The daemon's API. Every URL is relative, so that the page works under a path prefix.

const TOKEN_STORAGE_KEY = `fleetup.token:${location.pathname}`;
const REQUEST_TIMEOUT_MS = 20_000;

/** The daemon answered with an error status. */
export class ApiError extends Error {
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
  get: () => sessionStorage.getItem(TOKEN_STORAGE_KEY) ?? "",
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN_STORAGE_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_STORAGE_KEY),
};

/** @param {unknown} error */
export const isUnauthorized = (error) => error instanceof ApiError && error.status === 401;

/** @param {unknown} error */
export function errorMessage(error) {
  if (isUnauthorized(error)) return "That token was refused.";
  return error instanceof ApiError ? error.message : "The daemon does not answer.";
}

/** @type {(path: string, init: RequestInit, bearer: string) => Promise<Response>} */
async function request(path, init, bearer) {
  // fetch throws on characters outside printable ASCII, and that error would look like a daemon that is down.
  if (/[^ -~]/.test(bearer)) throw new ApiError(401, "not a token");
  // No other site can add this header, so the daemon accepts the cookie for a write only with it.
  const headers = { ...init.headers, "X-Fleetup-Page": "1", ...(bearer && { Authorization: `Bearer ${bearer}` }) };
  const signal = init.signal ?? AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(`api/v1/${path}`, { ...init, headers, signal, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error ?? `The server answered ${response.status}.`);
}

/**
 * @template T
 * @param {string} path
 * @param {Record<string, string | number>} query whose empty values are left out
 * @returns {Promise<T>}
 */
export async function get(path, query = {}, bearer = token.get()) {
  const parameters = Object.entries(query).flatMap(([name, value]) => (value === "" ? [] : [[name, String(value)]]));
  return (await request(parameters.length ? `${path}?${new URLSearchParams(parameters)}` : path, {}, bearer)).json();
}

/** @type {(path: string, flags: object, bearer: string) => Promise<{message: string}>} */
export async function post(path, flags, bearer) {
  const init = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(flags) };
  return (await request(path, init, bearer)).json();
}

/**
 * Calls `onEvents` whenever events arrive, until the stream ends.
 * This uses fetch, because EventSource cannot send a token.
 * @param {() => void} onEvents
 */
export async function followEvents(onEvents) {
  const idleAbort = new AbortController();
  // The daemon sends a heartbeat every 15 s, so a much longer silence means a dead connection.
  const startIdleTimer = () => setTimeout(() => idleAbort.abort(), 45_000);
  let timer = startIdleTimer();
  try {
    const reader = (await request("events/stream", { signal: idleAbort.signal }, token.get())).body?.getReader();
    for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
      clearTimeout(timer);
      timer = startIdleTimer();
      if (new TextDecoder().decode(chunk.value).includes("data:")) onEvents();
    }
  } finally {
    clearTimeout(timer);
  }
}
