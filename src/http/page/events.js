// The Events tab: the event log, newest first.

import { h } from "./dom.js";
import { filters, selectFilter } from "./filters.js";
import { matcher } from "./fleet.js";
import { fullTime, shortTime } from "./format.js";
import { resource } from "./live.js";
import { redraw, route } from "./state.js";
import { badge, button, categoryOfName, clusterLink, empty, withCode } from "./widgets.js";

/** @import { View } from "./dom.js" */
/** @import { Fleet } from "./fleet.js" */
/** @import { EventPage, FleetEvent } from "./types.js" */

const KINDS = `Failed RollbackFailed RollingBack RolledBack Halted Deferred Unreachable Warning Incident IncidentEnded
  Health Upgrading Upgraded Wave Completed Write Hook Output Approve Pause Resume Abort Retry Skip Rollback
  Refused Edit Chosen Source`.split(/\s+/);

/** @type {ReturnType<typeof resource<EventPage>>} */
const readEvents = resource("events", 0);

/** The current filter, and the `before` value of each page after the first. */
let paging = { filter: "", before: /** @type {number[]} */ ([]) };

/** @type {(event: FleetEvent, withCluster: boolean) => View} */
export function eventRow({ seq, at, kind, reason, message, cluster, rollout }, withCluster) {
  return h(
    "li",
    { key: String(seq) },
    h("time", { class: "muted", datetime: at, title: fullTime(at) }, shortTime(at)),
    badge(kind, categoryOfName(reason === "Degraded" ? reason : kind)),
    withCluster && h("span", {}, cluster && clusterLink(cluster)),
    h("span", { class: "muted" }, rollout),
    h("p", {}, reason && h("strong", {}, `${reason}: `), withCode(message)),
  );
}

/** @param {Fleet} fleet */
export function events(fleet) {
  const { rollout, kind } = route;
  const cluster = fleet.clusters.has(route.q.trim()) ? route.q.trim() : "";
  const filter = `${cluster} ${rollout} ${kind}`;
  if (paging.filter !== filter) paging = { filter, before: [] };
  const { value, error } = readEvents({ cluster, rollout, kind, limit: 100, before: paging.before.at(-1) ?? "" });
  const matches = matcher(route.q);
  const rows = (value?.events ?? [])
    .filter((event) =>
      matches([event.cluster, event.rollout, event.kind, event.reason, event.message].join(" ").toLowerCase()),
    )
    .map((event) => eventRow(event, true));
  const showPage = (/** @type {number[]} */ before) => () => {
    paging.before = before;
    redraw();
  };
  return [
    filters(fleet, selectFilter("kind", "All kinds", KINDS)),
    h(
      "section",
      { class: "card" },
      h(
        "header",
        {},
        h("h2", { class: "grow" }, "Events"),
        button("Newer", showPage(paging.before.slice(0, -1)), { disabled: !paging.before.length }),
        button("Older", showPage([...paging.before, value?.next ?? 0]), { disabled: !value?.next }),
      ),
      rows.length ? h("ol", { class: "events" }, rows) : empty(error ?? (value ? "No events match." : "Loading…")),
    ),
  ];
}
