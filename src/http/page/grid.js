// The Fleet tab: a card for each rollout, a row for each wave, and a cell for each upgrade, sorted by category.

import { approveButton, canRetry, canRollBack, canSkip, liftHaltButton } from "./commands.js";
import { h } from "./dom.js";
import { filtered, filters, isFiltered } from "./filters.js";
import { approvalDue, approvalsText, CATEGORIES, groupBy, isActive, isLate, isUnreachable, matcher } from "./fleet.js";
import { count, duration, humanize, number, relative } from "./format.js";
import { navigate, route } from "./state.js";
import { steerButton } from "./steer.js";
import { badge, button, empty, icon, menu, timeElement, withCode } from "./widgets.js";

/** @import { Child, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Follow, Rollout, Wave } from "./types.js" */

/** A wave with more upgrades than this shows icons in place of named tiles. */
const MAX_TILES = 48;

/** @param {Item} item */
function caption({ upgrade, category, mainWait }) {
  const { phase, progress, expectedStart, from, to } = upgrade;
  if (category === "moving" && progress?.total && mainWait.reason === "InProgress") {
    return `${progress.done} of ${progress.total} · ${upgrade.step && upgrade.step !== "rollout" ? humanize(upgrade.step) : to}`;
  }
  if (upgrade.incident)
    return upgrade.excused ? "Unhealthy · excused" : `Unhealthy · ${relative(upgrade.incident.since)}`;
  if (upgrade.excused) return `${humanize(mainWait.reason || phase)} · excused`;
  if (category === "unreverted")
    return `Rollback: ${humanize(upgrade.blockers.at(-1)?.reason ?? "Waiting").toLowerCase()}`;
  if (category === "done" && isLate(upgrade)) return "Upgraded late";
  if (category === "done") return phase === "Upgraded" && from ? `${from} → ${to}` : humanize(phase);
  if (["reverting", "back", "failed"].includes(category)) return humanize(phase);
  if (expectedStart && ["OutsideWindow", "NotBefore"].includes(mainWait.reason))
    return `Starts ${relative(expectedStart)}`;
  return humanize(mainWait.reason || phase);
}

/** @type {(item: Item, isDense: boolean, isFirst: boolean) => View} */
function cell(item, isDense, isFirst) {
  const { key, rollout, upgrade, category, mainWait } = item;
  const { cluster, phase, progress, target } = upgrade;
  const props = {
    key,
    type: "button",
    class: `${isDense ? "icon" : "tile"} ${category}`,
    title: `${cluster}: ${humanize(phase)}\n${target}${mainWait.message && `\n${mainWait.reason}: ${mainWait.message}`}`,
    // Tab stops once in each wave; the arrow keys move between the wave's cells.
    tabindex: isFirst ? 0 : -1,
    "aria-current": cluster === route.cluster && "true",
    "data-test": "upgrade",
    "data-cluster": cluster,
    "data-rollout": rollout.name,
    "data-phase": phase,
    "data-category": category,
  };
  if (isDense) return h("button", props);
  const bar = progress && h("i", { vars: { done: progress.done / Math.max(1, progress.total) } });
  return h("button", props, icon(category), h("b", {}, cluster), h("small", {}, caption(item)), bar);
}

/**
 * Handles clicks for a whole wave, so that 5,000 cells do not need 5,000 listeners.
 * @param {Event} event
 */
function openCell(event) {
  const cluster = /** @type {Element} */ (event.target).closest("button")?.dataset.cluster;
  if (cluster) navigate({ cluster });
}

/** @type {(label: string, cells: View[], isDense: boolean) => View} */
const cellsOf = (label, cells, isDense) =>
  h("div", { class: isDense ? "cells dense" : "cells", role: "group", "aria-label": label, onclick: openCell }, cells);

/** @param {Item[]} items */
const countByCategory = (items) =>
  [...groupBy(items, (item) => item.category).values()].map((group) => ({
    category: group[0].category,
    amount: group.length,
    label: `${number(group.length)} ${CATEGORIES[group[0].category].toLowerCase()}`,
  }));

/** @type {(rollout: Rollout, items: Item[], wave?: string) => Child[]} */
function bulkCommands(rollout, items, wave) {
  const upgrades = items.map((item) => item.upgrade);
  // A whole run can be rolled back even while all its upgrades are in flight.
  const canRollBackAny = upgrades.some(
    (upgrade) => canRollBack(rollout, upgrade) || (rollout.reversible && upgrade.startedAt),
  );
  return [
    upgrades.some(canRetry) && steerButton({ verb: "retry", rollout, wave }, {}, "Retry failed upgrades"),
    upgrades.some(canSkip) && steerButton({ verb: "skip", rollout, wave }, {}, "Skip waiting or failed upgrades"),
    canRollBackAny && steerButton({ verb: "rollback", rollout, wave }),
  ];
}

/**
 * Counts unhealthy targets, because a phase such as `Completed` says nothing about their current health.
 * @param {Item[]} items
 */
function unhealthyBadge(items) {
  const amount = items.filter((item) => item.category === "unhealthy").length;
  return amount > 0 && badge(`${number(amount)} unhealthy`, "unhealthy");
}

/** @type {(rollout: Rollout, wave: Wave, items: Item[], all: Item[]) => View} */
function waveRow(rollout, wave, items, all) {
  const isDense = items.length > MAX_TILES;
  const due = approvalDue(rollout, wave);
  const soak = wave.phase === "Soaking" && `${duration(wave.soakRemainingSeconds * 1000)} of soak left`;
  const approval = {
    class: due ? "button primary" : "button",
    "data-test": "approve",
    "data-wave": wave.name,
    "data-rollout": rollout.name,
  };
  const counts = countByCategory(items).map((group) =>
    h("span", { key: group.category }, icon(group.category), group.label),
  );
  const cells = items.map((item, index) => cell(item, isDense, index === 0));
  return h(
    "section",
    { key: wave.name, class: "wave" },
    h(
      "header",
      {},
      h("h3", {}, wave.name, h("span", { class: "muted" }, ` ${number(all.length)}`)),
      rollout.waves.length > 1 && menu(`Steer wave ${wave.name}`, bulkCommands(rollout, all, wave.name)),
      h("div", {}, wave.phase && badge(wave.phase), " ", unhealthyBadge(all)),
      h("p", { class: "muted" }, soak || (wave.message !== rollout.message && withCode(wave.message))),
      approvalsText(wave) && h("p", { class: "muted", "data-test": "approvals" }, approvalsText(wave)),
      (due || (wave.needsApproval && isActive(rollout))) && approveButton(rollout, wave.name, due, approval),
    ),
    h(
      "div",
      {},
      isDense && h("p", { class: "legend" }, counts),
      items.length ? cellsOf(`Wave ${wave.name}`, cells, isDense) : h("p", { class: "muted" }, "No clusters."),
    ),
  );
}

/** @param {Follow} follow */
function followLine({ selector, source, range, next, message, passedOver, lastRead, error }) {
  const notTaken = passedOver.filter(({ version }) => version !== next);
  return h(
    "p",
    { "data-test": "follow" },
    error && icon("stuck"),
    h("strong", {}, selector ? `Follows, for ${selector}: ` : "Follows: "),
    `${range} of ${source}, `,
    lastRead ? ["read ", timeElement(lastRead)] : "never read",
    `. Next: ${next ?? "none"}; `,
    withCode(message),
    notTaken.length > 0 && `. Not taken: ${notTaken.map(({ version, reason }) => `${version} ${reason}`).join("; ")}`,
    ".",
  );
}

/** @type {(rollout: Rollout, items: Item[], all: Item[]) => View} */
function card(rollout, items, all) {
  const [shown, unfiltered] = [items, all].map((list) => groupBy(list, (item) => item.upgrade.wave));
  // An upgrade that no wave selects, or one of an earlier run, must still be seen.
  const unlistedWaves = [...unfiltered.keys()]
    .filter((name) => rollout.waves.every((wave) => wave.name !== name))
    .map((name) => ({ name, phase: "", reason: "", message: "", needsApproval: false, soakRemainingSeconds: 0 }));
  const waves = [...rollout.waves, ...unlistedWaves].filter((wave) => shown.has(wave.name) || !isFiltered());
  const isLive = isActive(rollout) || rollout.phase === "RollingBack";
  /** @type {("pause" | "resume")[]} */
  const [verb, other] = ["Paused", "GuardRemoved"].includes(rollout.reason) ? ["resume", "pause"] : ["pause", "resume"];
  const done = all.filter((item) => item.category === "done").length;
  const meterSegments = countByCategory(all).map(({ category, amount, label }) =>
    h("i", { key: category, class: category, title: label, vars: { amount } }),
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
      h("span", { class: "muted grow" }, rollout.run ? `${rollout.driver} · run ${rollout.run}` : rollout.driver),
      h("span", { class: "meter", "aria-hidden": "true" }, meterSegments),
      h("span", { class: "muted", "data-test": "done" }, `${number(done)} of ${number(all.length)} done`),
      h(
        "div",
        { class: "actions" },
        steerButton({ verb, rollout }, { "data-test": verb, "data-rollout": rollout.name }),
        // The status shows a pause only while the pause is what holds the run, so both verbs are always offered.
        menu(`Steer ${rollout.name}`, [
          steerButton({ verb: other, rollout }),
          liftHaltButton(rollout),
          ...bulkCommands(rollout, all),
          isLive && steerButton({ verb: "abort", rollout }),
        ]),
      ),
      rollout.message && h("p", {}, h("strong", {}, `${humanize(rollout.reason)}: `), withCode(rollout.message)),
      rollout.follow?.map(followLine),
      rollout.exempt && h("p", {}, h("strong", {}, "Exempt: "), rollout.exempt),
      rollout.pinnedImages.map((image) => h("p", {}, h("strong", {}, "Pinned: "), h("code", {}, image))),
    ),
    waves.map((wave) => waveRow(rollout, wave, shown.get(wave.name) ?? [], unfiltered.get(wave.name) ?? [])),
  );
}

/** @param {Fleet} fleet */
function clustersWithoutRollout({ status, items }) {
  if (route.rollout || route.show) return false;
  const busy = new Set(items.map((item) => item.upgrade.cluster));
  const matches = matcher(route.q);
  const cells = status.clusters.flatMap((cluster) => {
    if (busy.has(cluster.name)) return [];
    const labels = Object.entries(cluster.labels).map(([name, value]) => `${name}=${value}`);
    const note = isUnreachable(cluster) ? "Unreachable" : (cluster.kubernetesVersion ?? cluster.message);
    return matches([cluster.name, note, ...labels].join(" ").toLowerCase()) ? [{ cluster, note }] : [];
  });
  const isDense = cells.length > MAX_TILES;
  const views = cells.map(({ cluster, note }, index) => {
    const { name } = cluster;
    const category = isUnreachable(cluster) ? "stuck" : "out";
    const props = {
      key: name,
      type: "button",
      title: `${name}: ${note}`,
      tabindex: index ? -1 : 0,
      "data-cluster": name,
    };
    const label = !isDense && [icon(category), h("b", {}, name), h("small", {}, note)];
    return h("button", { ...props, class: `${isDense ? "icon" : "tile"} ${category}` }, label);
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
  const [shown, unfiltered] = [filtered(fleet), fleet.items].map((list) => groupBy(list, (item) => item.rollout.name));
  const cards = fleet.status.rollouts
    .filter((rollout) => shown.has(rollout.name) || !isFiltered())
    .map((rollout) => card(rollout, shown.get(rollout.name) ?? [], unfiltered.get(rollout.name) ?? []));
  const rest = clustersWithoutRollout(fleet);
  const clear = button("Clear the filters", () => navigate({ q: "", rollout: "", show: "" }), { class: "link" });
  const nothing = isFiltered() ? empty("Nothing matches. ", clear) : empty("The fleet file has no rollouts.");
  return [filters(fleet), cards, rest, !cards.length && !rest && nothing];
}
