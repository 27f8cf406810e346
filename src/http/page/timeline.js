// Past and forecast upgrades on one axis, over the windows and freezes that apply to each cluster.

import { h } from "./dom.js";
import { filtered, filters } from "./filters.js";
import { groupBy } from "./fleet.js";
import { clock, DAY, date, HOUR, MINUTE, moment, number, stamp, words } from "./format.js";
import { resource } from "./live.js";
import { button, clusterLink, empty, mark, standingOf } from "./parts.js";
import { go, redraw, route } from "./state.js";

/** @import { Child, Props, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Attempt, Calendar, Span } from "./types.js" */
/**
 * @typedef {{start: number, end: number}} Range
 * @typedef {Range & {key: string, standing: string, label: string}} Bar
 */

const RANGES = new Map(Object.entries({ hour: HOUR, day: DAY, week: 7 * DAY, month: 30 * DAY }));
const STEPS = [5000, 15_000, MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 2 * DAY, 7 * DAY];
const ROWS = 50;
const MOST_ATTEMPTS = 10_000;

/** @type {ReturnType<typeof resource<{attempts: Attempt[]}>>} */
const readAttempts = resource("history", 1000);
/** @type {ReturnType<typeof resource<Calendar>>} */
const readCalendar = resource("calendar", 10_000);

/** How far the reader has moved from now, in halves of the range, and the first row that they see. */
const view = { shift: 0, first: 0, filter: "" };

/** @type {(span: Span) => Range} */
const rangeOf = ({ start, end }) => ({ start: Date.parse(start), end: Date.parse(end) });

/** @type {(item: Item, attempts: Attempt[], now: number) => Bar[]} */
function barsOf({ upgrade }, attempts, now) {
  const bars = attempts.map(({ id, from, to, result, message, startedAt, completedAt }) => ({
    key: id,
    start: Date.parse(startedAt),
    end: completedAt ? Date.parse(completedAt) : now,
    standing: result ? standingOf(result) : "moving",
    label: `${from} → ${to}: ${words(result ?? "in flight")}${message && `\n${message}`}`,
  }));
  if (upgrade.expectedStart && upgrade.expectedEnd) {
    const { start, end } = rangeOf({ start: upgrade.expectedStart, end: upgrade.expectedEnd });
    const label = `Forecast: to ${upgrade.to}`;
    if (end > now) bars.push({ key: "forecast", start: Math.max(start, now), end, standing: "forecast", label });
  }
  return bars;
}

/**
 * "Fit" shows the present runs, in no more than the two months that the calendar gives at once.
 * @type {(items: Item[], now: number) => Range}
 */
function visibleRange(items, now) {
  const length = RANGES.get(route.range);
  let [start, end] = [now - (length ?? 0) / 2, now + (length ?? 0) / 2];
  if (!length) {
    for (const { upgrade } of items) {
      if (upgrade.startedAt) start = Math.min(start, Date.parse(upgrade.startedAt));
      if (upgrade.expectedEnd) end = Math.max(end, Date.parse(upgrade.expectedEnd));
    }
    [start, end] = [Math.max(start, now - 21 * DAY), Math.min(end, now + 33 * DAY)];
    const margin = Math.max(3000, (end - start) * 0.04);
    [start, end] = [start - margin, end + margin];
  }
  const shift = (view.shift * (end - start)) / 2;
  return { start: start + shift, end: end + shift };
}

/** @type {(range: Range, part: Range, props: Props, ...children: Child[]) => Child} */
function placed(range, part, props, ...children) {
  if (part.end < range.start || part.start > range.end) return false;
  const at = (/** @type {number} */ time) => Math.min(1, Math.max(0, (time - range.start) / (range.end - range.start)));
  return h("span", { ...props, vars: { from: at(part.start), to: at(part.end) } }, children);
}

/** @param {Range} range */
function ticks(range) {
  const step = STEPS.find((it) => (range.end - range.start) / it <= 9) ?? 14 * DAY;
  /** @type {Child[]} */
  const views = [];
  // Counted on the wall clock, so that ticks fall on local hours and midnights.
  const offset = (/** @type {number} */ at) => new Date(at).getTimezoneOffset() * MINUTE;
  for (let wall = Math.ceil((range.start - offset(range.start)) / step) * step; ; wall += step) {
    const at = wall + offset(wall);
    // A label at the very end would be cut off.
    if (at > range.end - (range.end - range.start) * 0.07) return views;
    const label = wall % DAY === 0 ? date(at) : clock(at).slice(0, step < MINUTE ? 8 : 5);
    views.push(placed(range, { start: at, end: at }, { key: String(at), class: "tick" }, label));
  }
}

/**
 * The times at which none of the windows is open.
 * @type {(range: Range, open: Range[]) => Range[]}
 */
function gaps(range, open) {
  const closed = [];
  let start = range.start;
  for (const span of [...open.sort((a, b) => a.start - b.start), { start: range.end, end: range.end }]) {
    if (span.start > start) closed.push({ start, end: span.start });
    start = Math.max(start, span.end);
  }
  return closed;
}

/** @type {(range: Range, calendar: Calendar, item: Item) => Child} */
function backdrop(range, calendar, { rollout, upgrade }) {
  const scope = calendar.scopes.find((it) => it.rollout === rollout.name && it.clusters.includes(upgrade.cluster));
  const covers = (/** @type {string[]} */ streams) => !streams.length || streams.includes(upgrade.stream);
  const open = calendar.windows
    .filter((it) => scope?.windows?.includes(it.name) && covers(it.streams))
    .flatMap((it) => it.spans.map(rangeOf));
  const freezes = calendar.freezes.filter(
    ({ name, streams }) => scope?.freezes.includes(name) && (covers(streams) || upgrade.stream === "unknown"),
  );
  const title = `Outside its windows: ${scope?.windows?.join(", ") || "it has none"}`;
  return [
    scope?.windows && gaps(range, open).map((gap) => placed(range, gap, { class: "closed", title })),
    freezes.map((it) => placed(range, rangeOf(it), { class: "freeze", title: `Freeze ${it.name}` })),
  ];
}

/** @type {(key: string, label: Child, ...track: Child[]) => View} */
const lane = (key, label, ...track) =>
  h("div", { key, class: "lane" }, h("div", { class: "name" }, label), h("div", { class: "track" }, track));

/** @type {(range: Range, calendar: Calendar) => Child} */
function calendarLanes(range, { windows, freezes }) {
  /** @type {(kind: string, name: string, spans: Span[]) => Child} */
  const laneOf = (kind, name, spans) => {
    const title = (/** @type {Span} */ it) => `${name}\n${moment(it.start)} to ${moment(it.end)}`;
    const parts = spans.map((it) => placed(range, rangeOf(it), { class: `${kind} band`, title: title(it) }));
    const label = [h("span", { class: "muted" }, words(kind)), ` ${name}`];
    return parts.some(Boolean) && lane(`${kind} ${name}`, label, parts);
  };
  return [
    windows.map((it) => laneOf("window", it.name, it.spans)),
    [...groupBy(freezes, (it) => it.name)].map(([name, spans]) => laneOf("freeze", name, spans)),
  ];
}

/** @type {(range: Range, cluster: string, bar: Bar) => Child} */
function barView(range, cluster, bar) {
  const title = `${cluster}\n${bar.label}\n${moment(bar.start)} to ${moment(bar.end)}`;
  const props = { key: bar.key, class: `bar ${bar.standing}`, title, role: "img", "data-test": "bar" };
  const onclick = () => go({ cluster });
  return placed(range, bar, { ...props, onclick }, bar.standing !== "forecast" && mark(bar.standing));
}

/** @param {Partial<typeof view>} change */
const look = (change) => () => {
  Object.assign(view, change);
  redraw();
};

/** @param {Range} range */
function controls(range) {
  const choose = (/** @type {string} */ name) => () => {
    view.shift = 0;
    go({ range: name });
  };
  const ranges = ["fit", ...RANGES.keys()].map((name) =>
    button(words(name), choose(name), { "aria-pressed": String(route.range === name) }),
  );
  return h(
    "header",
    {},
    h("h2", {}, "Timeline"),
    h("span", { class: "muted grow", title: moment(range.start) }, `${stamp(range.start)} to ${stamp(range.end)}`),
    h(
      "div",
      { class: "joined" },
      button("‹", look({ shift: view.shift - 1 }), { "aria-label": "Earlier" }),
      button("Now", look({ shift: 0 })),
      button("›", look({ shift: view.shift + 1 }), { "aria-label": "Later" }),
    ),
    h("div", { class: "joined" }, ranges),
  );
}

/** @param {number} rows */
function footer(rows) {
  const keys = Object.entries({
    forecast: "Forecast",
    window: "Window",
    closed: "Outside its windows",
    freeze: "Freeze",
  });
  const [first, last] = [view.first + 1, Math.min(rows, view.first + ROWS)];
  return h(
    "div",
    { class: "pager" },
    h(
      "p",
      { class: "legend grow" },
      keys.map(([kind, label]) => h("span", {}, h("i", { class: `swatch ${kind}` }), label)),
    ),
    rows > ROWS && [
      h("span", { class: "muted" }, `${number(first)}–${number(last)} of ${number(rows)}`),
      button("Previous", look({ first: view.first - ROWS }), { disabled: first === 1 }),
      button("Next", look({ first: view.first + ROWS }), { disabled: last === rows }),
    ],
  );
}

/**
 * The rows to draw, in the order of their turns. A new filter starts where the work is.
 * @type {(fleet: Fleet, items: Item[]) => Item[]}
 */
function pageOf({ status }, items) {
  const turn = (/** @type {Item} */ { upgrade }) =>
    Date.parse(upgrade.startedAt ?? upgrade.expectedStart ?? "") || Number.MAX_SAFE_INTEGER;
  const rows = items
    .map((item) => ({ item, rank: status.rollouts.indexOf(item.rollout), turn: turn(item) }))
    .sort((a, b) => a.rank - b.rank || a.turn - b.turn)
    .map((it) => it.item);
  const filter = `${route.q} ${route.rollout} ${route.show}`;
  const wanted = filter === view.filter ? view.first : rows.findIndex((it) => it.upgrade.expectedEnd);
  const first = Math.max(0, Math.min(wanted, rows.length - ROWS));
  Object.assign(view, { filter, first });
  return rows.slice(first, first + ROWS);
}

/** @param {Fleet} fleet */
export function timeline(fleet) {
  const [items, now] = [filtered(fleet), Date.now()];
  const range = visibleRange(items, now);
  // Whole days, so that the query stays the same while the axis creeps on.
  const day = (/** @type {number} */ days) => new Date(days * DAY).toISOString();
  const calendar = readCalendar({ from: day(Math.floor(range.start / DAY)), to: day(Math.ceil(range.end / DAY)) });
  const past = readAttempts({ only: "attempts", limit: MOST_ATTEMPTS, rollout: route.rollout });
  const attempts = groupBy(past.value?.attempts ?? [], (it) => `${it.rollout} ${it.cluster} ${it.target}`);

  const rows = pageOf(fleet, items);
  const row = (/** @type {Item} */ item) => {
    const { cluster, phase } = item.upgrade;
    const bars = barsOf(item, attempts.get(item.key) ?? [], now).map((bar) => barView(range, cluster, bar));
    const note = !bars.some(Boolean) && h("span", { class: "note" }, words(item.why.reason || phase));
    const behind = calendar.value && backdrop(range, calendar.value, item);
    return lane(item.key, [mark(item.standing), clusterLink(cluster)], behind, bars, note);
  };
  const groups = [...groupBy(rows, (it) => it.rollout.name)].map(([name, group]) =>
    h("section", { key: name }, h("h3", {}, `${name} ${group[0].rollout.version}`), group.map(row)),
  );
  const axis = h(
    "div",
    { class: "axis" },
    ticks(range),
    placed(range, { start: now, end: now }, { class: "now" }, "now"),
  );
  const error = past.error ?? calendar.error;
  return [
    filters(fleet),
    h(
      "section",
      { class: "card timeline" },
      controls(range),
      footer(items.length),
      error && h("p", { class: "error" }, `A part of the timeline could not be read. ${error}`),
      past.value?.attempts.length === MOST_ATTEMPTS &&
        h("p", { class: "pager muted" }, `Only the latest ${number(MOST_ATTEMPTS)} attempts are drawn.`),
      items.length
        ? h("div", { class: "chart" }, axis, calendar.value && calendarLanes(range, calendar.value), groups)
        : empty("Nothing matches."),
    ),
  ];
}
