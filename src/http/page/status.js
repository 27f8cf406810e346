// Reads the status in pages, so that no request occupies the daemon for long.

import { get } from "./api.js";

/** @import { Status } from "./types.js" */

const CLUSTERS_PER_PAGE = 1000;
/** The summary shows neither progress nor why an upgrade waits, so the pages are read at least this often. */
const MAX_AGE_MS = 30_000;

/**
 * The last status that had several pages, with the summary that was read just before it.
 * @type {{status: Status, summary: string, readAt: number} | null}
 */
let large = null;

/** @type {(earlier: Status, page: Status) => Status} */
function appendPage(earlier, page) {
  const rollouts = page.rollouts.map((rollout) => {
    const upgrades = earlier.rollouts.find(({ name }) => name === rollout.name)?.upgrades ?? [];
    return { ...rollout, upgrades: upgrades.concat(rollout.upgrades) };
  });
  return { ...page, clusters: earlier.clusters.concat(page.clusters), rollouts };
}

/** @returns {Promise<Status>} */
async function readPages() {
  /** @type {Status} */
  let status = await get("status", { limit: CLUSTERS_PER_PAGE });
  while (status.next)
    status = appendPage(status, await get("status", { limit: CLUSTERS_PER_PAGE, after: status.next }));
  return status;
}

/**
 * The whole status. In a large fleet, this is the previous status for as long as the summary stays the same.
 * @param {boolean} hasChanged whether the caller knows of a change
 */
export async function readStatus(hasChanged) {
  const summary = large ? JSON.stringify(await get("summary")) : "";
  if (large?.summary === summary && !hasChanged && Date.now() - large.readAt < MAX_AGE_MS) return large.status;
  const readAt = Date.now();
  const status = await readPages();
  large = status.clusters.length > CLUSTERS_PER_PAGE ? { status, summary, readAt } : null;
  return status;
}
