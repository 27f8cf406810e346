// Keeps the status up to date, together with the other resources that views read.

import { errorMessage, followEvents, get, isUnauthorized, token } from "./api.js";
import { buildFleet } from "./fleet.js";
import { redraw, state } from "./state.js";
import { readStatus } from "./status.js";

/** The status is also polled, because an upgrade's progress produces no event. */
const POLL_MS = { active: 2000, idle: 10_000, hidden: 60_000 };
const MIN_POLL_GAP_MS = 400;

let isRefreshRequested = false;

/** Asks for the status to be read again soon. */
export function requestRefresh() {
  isRefreshRequested = true;
}

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** @param {boolean} wasRequested */
async function refresh(wasRequested) {
  const bearer = token.get();
  try {
    const status = await readStatus(wasRequested || !state.fleet || Boolean(state.outage));
    const fleet = status === state.fleet?.status ? state.fleet : buildFleet(status);
    Object.assign(state, { fleet, outage: "", readAt: Date.now() });
    if ((bearer || state.signInUrl) && !state.identity) identify(bearer);
  } catch (error) {
    if (!isUnauthorized(error)) state.outage = errorMessage(error);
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
  return state.outage || state.fleet?.items.some((item) => item.upgrade.progress) ? POLL_MS.active : POLL_MS.idle;
}

async function poll() {
  for (;;) {
    const wasRequested = isRefreshRequested;
    isRefreshRequested = false;
    const startedAt = Date.now();
    if (!state.needsLogin) await refresh(wasRequested);
    // A large fleet is read less often, so that the page stays idle most of the time.
    await sleep(Math.max(MIN_POLL_GAP_MS, Math.min(5000, (Date.now() - startedAt) * 4)));
    while (!(isRefreshRequested && !document.hidden) && Date.now() - startedAt < pollInterval()) await sleep(100);
  }
}

async function listen() {
  for (;;) {
    // A broken stream does not count as an outage: only a failed read of the status does.
    if (!state.needsLogin) await followEvents(requestRefresh).then(requestRefresh, requestRefresh);
    await sleep(3000);
  }
}

async function findSignInUrl() {
  for (;;) {
    /** @type {{url: string | null} | null} */
    const offer = await get("sign-in").catch(() => null);
    if (offer) {
      state.signInUrl = offer.url ?? "";
      if (offer.url) requestRefresh();
      return redraw();
    }
    await sleep(3000);
  }
}

export function startPolling() {
  findSignInUrl();
  document.addEventListener("visibilitychange", requestRefresh);
  poll();
  listen();
}

/**
 * A resource that a view reads beside the status. It is fetched on first use, and again after each new status.
 * @template T
 * @param {string} path
 * @param {number} minAgeMs
 * @returns {(query: Record<string, string | number>) => {value?: T, error?: string}}
 */
export function resource(path, minAgeMs) {
  /** @type {{key: string, requestedAt: number, busy: boolean, value?: T, error?: string}} */
  let latest = { key: "", requestedAt: 0, busy: false };
  return (query) => {
    const key = JSON.stringify(query);
    if (latest.key !== key) latest = { key, requestedAt: 0, busy: false };
    const entry = latest;
    if (!entry.busy && state.readAt > entry.requestedAt + minAgeMs) {
      Object.assign(entry, { busy: true, requestedAt: Date.now() });
      get(path, query)
        .then(
          (value) => Object.assign(entry, { value, error: undefined, busy: false }),
          (error) => Object.assign(entry, { error: errorMessage(error), busy: false }),
        )
        .then(redraw);
    }
    return entry;
  };
}
