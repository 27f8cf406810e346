// Keeps the status fresh, and with it whatever else a view reads.

import { explain, follow, get, isUnauthorized, token } from "./api.js";
import { fleetOf } from "./fleet.js";
import { redraw, state } from "./state.js";

/** Progress makes no event, so the stream alone is not enough. */
const POLL_MS = { moving: 2000, still: 10_000, hidden: 60_000 };
const LEAST_GAP_MS = 400;

let cued = false;

/** Asks for the status to be read again soon. */
export function cue() {
  cued = true;
}

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function refresh() {
  const bearer = token.get();
  try {
    Object.assign(state, { fleet: fleetOf(await get("status")), outage: "", readAt: Date.now() });
    if (bearer && !state.identity) identify(bearer);
  } catch (error) {
    if (!isUnauthorized(error)) state.outage = explain(error);
    else if (bearer === token.get()) {
      token.forget();
      Object.assign(state, { needsLogin: true, fleet: null, identity: null, outage: "" });
    }
  }
  redraw();
}

/** @param {string} bearer */
async function identify(bearer) {
  try {
    const identity = await get("whoami", {}, bearer);
    if (bearer === token.get()) state.identity = identity;
  } catch (error) {
    if (isUnauthorized(error) && bearer === token.get()) token.forget();
  }
  redraw();
}

function pollInterval() {
  if (document.hidden) return POLL_MS.hidden;
  return state.outage || state.fleet?.items.some((it) => it.upgrade.progress) ? POLL_MS.moving : POLL_MS.still;
}

async function poll() {
  for (;;) {
    cued = false;
    const began = Date.now();
    if (!state.needsLogin) await refresh();
    // A large fleet is read less often, so that the page stays idle most of the time.
    await sleep(Math.max(LEAST_GAP_MS, Math.min(5000, (Date.now() - began) * 4)));
    while (!(cued && !document.hidden) && Date.now() - began < pollInterval()) await sleep(100);
  }
}

async function listen() {
  for (;;) {
    // A broken stream is no outage in itself: the next read of the status decides that.
    if (!state.needsLogin) await follow(cue).then(cue, cue);
    await sleep(3000);
  }
}

export function keepFresh() {
  document.addEventListener("visibilitychange", cue);
  poll();
  listen();
}

/**
 * Something that a view reads beside the status. It is fetched when first asked for, and again after a new status.
 * @template T
 * @param {string} path
 * @param {number} leastAgeMs
 * @returns {(query: Record<string, string | number>) => {value?: T, error?: string}}
 */
export function resource(path, leastAgeMs) {
  /** @type {{key: string, askedAt: number, busy: boolean, value?: T, error?: string}} */
  let latest = { key: "", askedAt: 0, busy: false };
  return (query) => {
    const key = JSON.stringify(query);
    if (latest.key !== key) latest = { key, askedAt: 0, busy: false };
    const entry = latest;
    if (!entry.busy && state.readAt > entry.askedAt + leastAgeMs) {
      Object.assign(entry, { busy: true, askedAt: Date.now() });
      get(path, query)
        .then(
          (value) => Object.assign(entry, { value, error: undefined, busy: false }),
          (error) => Object.assign(entry, { error: explain(error), busy: false }),
        )
        .then(redraw);
    }
    return entry;
  };
}
