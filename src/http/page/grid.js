// The fleet: a card for each rollout, a row for each wave, and a cell for each upgrade, sorted by how it stands.

import { h } from "./dom.js";
import { filtered, filters, isFiltered } from "./filters.js";
import { approvalDue, groupBy, isLate, isUnderWay, isUnreachable, matcher, STANDINGS } from "./fleet.js";
import { count, duration, number, relative, words } from "./format.js";
import { approve, canRetry, canRollBack, canSkip, liftHalt } from "./offers.js";
import { badge, button, empty, mark, menu, prose } from "./parts.js";
import { go, route } from "./state.js";
import { steer } from "./steer.js";

/** @import { Child, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Rollout, Wave } from "./types.js" */

/** A wave with more upgrades than this has marks in place of named tiles. */
const MOST_TILES = 48;

/** @param {Item} item */
function caption({ upgrade, standing, why }) {
  const { phase, progress, expectedStart, from, to } = upgrade;
  if (standing === "moving" && progress?.total && why.reason === "InProgress") {
    return `${progress.done} of ${progress.total} · ${upgrade.step && upgrade.step !== "rollout" ? words(upgrade.step) : to}`;
  }
  if (upgrade.incident)
    return upgrade.excused ? "Unhealthy · excused" : `Unhealthy · ${relative(upgrade.incident.since)}`;
  if (upgrade.excused) return `${words(why.reason || phase)} · excused`;
  if (standing === "unreverted")
    return `Rollback: ${words(upgrade.blockers.at(-1)?.reason ?? "Waiting").toLowerCase()}`;
  if (standing === "done" && isLate(upgrade)) return "Upgraded late";
  if (standing === "done") return phase === "Upgraded" && from ? `${from} → ${to}` : words(phase);
  if (["reverting", "back", "failed"].includes(standing)) return words(phase);
  if (expectedStart && ["OutsideWindow", "NotBefore"].includes(why.reason)) return `Starts ${relative(expectedStart)}`;
  return words(why.reason || phase);
}

/** @type {(item: Item, isDense: boolean, isFirst: boolean) => View} */
function cell(item, isDense, isFirst) {
  const { key, rollout, upgrade, standing, why } = item;
  const { cluster, phase, progress, target } = upgrade;
  const props = {
    key,
    type: "button",
    class: `${isDense ? "mark" : "tile"} ${standing}`,
    title: `${cluster}: ${words(phase)}\n${target}${why.message && `\n${why.reason}: ${why.message}`}`,
    // One stop for Tab in each wave; the arrow keys do the rest.
    tabindex: isFirst ? 0 : -1,
    "aria-current": cluster === route.cluster && "true",
    "data-test": "upgrade",
    "data-cluster": cluster,
    "data-rollout": rollout.name,
    "data-phase": phase,
    "data-standing": standing,
  };
  if (isDense) return h("button", props);
  const bar = progress && h("i", { vars: { done: progress.done / Math.max(1, progress.total) } });
  return h("button", props, mark(standing), h("b", {}, cluster), h("small", {}, caption(item)), bar);
}

/**
 * One listener for a wave, and not 5,000.
 * @param {Event} event
 */
function openCell(event) {
  const cluster = /** @type {Element} */ (event.target).closest("button")?.dataset.cluster;
  if (cluster) go({ cluster });
}

/** @type {(label: string, cells: View[], isDense: boolean) => View} */
const cellsOf = (label, cells, isDense) =>
  h("div", { class: isDense ? "cells dense" : "cells", role: "group", "aria-label": label, onclick: openCell }, cells);

/** @param {Item[]} items */
const tally = (items) =>
  [...groupBy(items, (it) => it.standing).values()].map((group) => ({
    standing: group[0].standing,
    amount: group.length,
    label: `${number(group.length)} ${STANDINGS[group[0].standing].toLowerCase()}`,
  }));

/** @type {(rollout: Rollout, items: Item[], wave?: string) => Child[]} */
function bulk(rollout, items, wave) {
  const upgrades = items.map((it) => it.upgrade);
  // A whole run can be turned round while all its upgrades are in flight.
  const hasWayBack = upgrades.some((it) => canRollBack(rollout, it) || (rollout.reversible && it.startedAt));
  return [
    upgrades.some(canRetry) && steer({ verb: "retry", rollout, wave }, {}, "Retry what failed"),
    upgrades.some(canSkip) && steer({ verb: "skip", rollout, wave }, {}, "Skip what waits or failed"),
    hasWayBack && steer({ verb: "rollback", rollout, wave }),
  ];
}

/**
 * A phase such as `Completed` says nothing of how the targets are now.
 * @param {Item[]} items
 */
function unhealthyBadge(items) {
  const amount = items.filter((it) => it.standing === "unhealthy").length;
  return amount > 0 && badge(`${number(amount)} unhealthy`, "unhealthy");
}

/** @type {(rollout: Rollout, wave: Wave, items: Item[], all: Item[]) => View} */
function waveRow(rollout, wave, items, all) {
  const isDense = items.length > MOST_TILES;
  const due = approvalDue(rollout, wave);
  const soak = wave.phase === "Soaking" && `${duration(wave.soakRemainingSeconds * 1000)} of soak left`;
  const approval = { class: due ? "button primary" : "button", "data-test": "approve", "data-wave": wave.name };
  const counts = tally(items).map((it) => h("span", { key: it.standing }, mark(it.standing), it.label));
  const cells = items.map((item, index) => cell(item, isDense, index === 0));
  return h(
    "section",
    { key: wave.name, class: "wave" },
    h(
      "header",
      {},
      h("h3", {}, wave.name, h("span", { class: "muted" }, ` ${number(all.length)}`)),
      rollout.waves.length > 1 && menu(`Steer wave ${wave.name}`, bulk(rollout, all, wave.name)),
      h("div", {}, wave.phase && badge(wave.phase), " ", unhealthyBadge(all)),
      h("p", { class: "muted" }, soak || (wave.message !== rollout.message && prose(wave.message))),
      (due || (wave.needsApproval && isUnderWay(rollout))) && approve(rollout, wave.name, due, approval),
    ),
    h(
      "div",
      {},
      isDense && h("p", { class: "legend" }, counts),
      items.length ? cellsOf(`Wave ${wave.name}`, cells, isDense) : h("p", { class: "muted" }, "No clusters."),
    ),
  );
}

/** @type {(rollout: Rollout, items: Item[], all: Item[]) => View} */
function card(rollout, items, all) {
  const [shown, whole] = [items, all].map((it) => groupBy(it, (item) => item.upgrade.wave));
  // An upgrade that no wave selects, or one of an earlier run, must still be seen.
  const strays = [...whole.keys()]
    .filter((name) => rollout.waves.every((wave) => wave.name !== name))
    .map((name) => ({ name, phase: "", reason: "", message: "", needsApproval: false, soakRemainingSeconds: 0 }));
  const waves = [...rollout.waves, ...strays].filter((wave) => shown.has(wave.name) || !isFiltered());
  const isLive = isUnderWay(rollout) || rollout.phase === "RollingBack";
  /** @type {("pause" | "resume")[]} */
  const [verb, other] = ["Paused", "GuardRemoved"].includes(rollout.reason) ? ["resume", "pause"] : ["pause", "resume"];
  const done = all.filter((it) => it.standing === "done").length;
  const parts = tally(all).map(({ standing, amount, label }) =>
    h("i", { key: standing, class: standing, title: label, vars: { amount } }),
  );
  return h(
    "section",
    { key: rollout.name, class: "card rollout", "data-rollout": rollout.name, "data-phase": rollout.phase },
    h(
      "header",
      {},
      h("h2", {}, rollout.name, " ", h("span", { class: "version" }, rollout.version)),
      badge(rollout.phase),
      unhealthyBadge(all),
      h("span", { class: "muted grow" }, `${rollout.driver} · run ${rollout.run}`),
      h("span", { class: "meter", "aria-hidden": "true" }, parts),
      h("span", { class: "muted", "data-test": "done" }, `${number(done)} of ${number(all.length)} done`),
      h(
        "div",
        { class: "actions" },
        steer({ verb, rollout }, { "data-test": verb, "data-rollout": rollout.name }),
        // The status tells of a pause only while it is what holds the run, so both verbs are always at hand.
        menu(`Steer ${rollout.name}`, [
          steer({ verb: other, rollout }),
          liftHalt(rollout),
          ...bulk(rollout, all),
          isLive && steer({ verb: "abort", rollout }),
        ]),
      ),
      rollout.message && h("p", {}, h("strong", {}, `${words(rollout.reason)}: `), prose(rollout.message)),
      rollout.exempt && h("p", {}, h("strong", {}, "Exempt: "), rollout.exempt),
    ),
    waves.map((wave) => waveRow(rollout, wave, shown.get(wave.name) ?? [], whole.get(wave.name) ?? [])),
  );
}

/** @param {Fleet} fleet */
function idle({ status, items }) {
  if (route.rollout || route.show) return false;
  const [busy, matches] = [new Set(items.map((it) => it.upgrade.cluster)), matcher(route.q)];
  const cells = status.clusters.flatMap((cluster) => {
    if (busy.has(cluster.name)) return [];
    const labels = Object.entries(cluster.labels).map(([name, value]) => `${name}=${value}`);
    const note = isUnreachable(cluster) ? "Unreachable" : (cluster.kubernetesVersion ?? cluster.message);
    return matches([cluster.name, note, ...labels].join(" ").toLowerCase()) ? [{ cluster, note }] : [];
  });
  const isDense = cells.length > MOST_TILES;
  const views = cells.map(({ cluster, note }, index) => {
    const [{ name }, standing] = [cluster, isUnreachable(cluster) ? "stuck" : "out"];
    const props = {
      key: name,
      type: "button",
      title: `${name}: ${note}`,
      tabindex: index ? -1 : 0,
      "data-cluster": name,
    };
    const label = !isDense && [mark(standing), h("b", {}, name), h("small", {}, note)];
    return h("button", { ...props, class: `${isDense ? "mark" : "tile"} ${standing}` }, label);
  });
  const heading = h(
    "header",
    {},
    h("h3", {}, "In no rollout"),
    h("p", { class: "muted" }, count(cells.length, "cluster")),
  );
  return cells.length > 0 && h("section", { class: "card wave" }, heading, cellsOf("In no rollout", views, isDense));
}

/** @param {Fleet} fleet */
export function grid(fleet) {
  const [shown, whole] = [filtered(fleet), fleet.items].map((it) => groupBy(it, (item) => item.rollout.name));
  const cards = fleet.status.rollouts
    .filter((it) => shown.has(it.name) || !isFiltered())
    .map((it) => card(it, shown.get(it.name) ?? [], whole.get(it.name) ?? []));
  const rest = idle(fleet);
  const clear = button("Clear the filters", () => go({ q: "", rollout: "", show: "" }), { class: "link" });
  const nothing = isFiltered() ? empty("Nothing matches. ", clear) : empty("The fleet file has no rollouts.");
  return [filters(fleet), cards, rest, !cards.length && !rest && nothing];
}
