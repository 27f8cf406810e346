// The Timeline tab: past and forecast upgrades on one axis, over the windows and freezes that apply to each cluster.

import { h } from "./dom.js";
import { filtered, filters } from "./filters.js";
import { groupBy } from "./fleet.js";
import { clock, DAY, date, fullTime, HOUR, humanize, MINUTE, number, shortTime } from "./format.js";
import { resource } from "./live.js";
import { navigate, redraw, route } from "./state.js";
import { button, categoryOfName, clusterLink, empty, icon } from "./widgets.js";

/** @import { Child, Props, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Attempt, Calendar, Span } from "./types.js" */
/**
 * @typedef {{start: number, end: number}} Range
 * @typedef {Range & {key: string, category: string, label: string}} Bar
 */

const RANGES = new Map(Object.entries({ hour: HOUR, day: DAY, week: 7 * DAY, month: 30 * DAY }));
const TICK_INTERVALS = [5000, 15_000, MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 2 * DAY, 7 * DAY];
const ROWS_PER_PAGE = 50;
const MAX_ATTEMPTS = 10_000;

/** @type {ReturnType<typeof resource<{attempts: Attempt[]}>>} */
const readAttempts = resource("history", 1000);
/** @type {ReturnType<typeof resource<Calendar>>} */
const readCalendar = resource("calendar", 10_000);

/** `shift` is the distance from now, in halves of the visible range. `first` is the index of the first visible row. */
const view = { shift: 0, first: 0, filter: "" };

/** @type {(span: Span) => Range} */
const rangeOf = ({ start, end }) => ({ start: Date.parse(start), end: Date.parse(end) });

/** @type {(item: Item, attempts: Attempt[], now: number) => Bar[]} */
function barsOf({ upgrade }, attempts, now) {
  const bars = attempts.map(({ id, from, to, result, message, startedAt, completedAt }) => ({
    key: id,
    start: Date.parse(startedAt),
    end: completedAt ? Date.parse(completedAt) : now,
    category: result ? categoryOfName(result) : "moving",
    label: `${from} → ${to}: ${humanize(result ?? "in flight")}${message && `\n${message}`}`,
  }));
  if (upgrade.expectedStart && upgrade.expectedEnd) {
    const { start, end } = rangeOf({ start: upgrade.expectedStart, end: upgrade.expectedEnd });
    const label = `Forecast: to ${upgrade.to}`;
    if (end > now) bars.push({ key: "forecast", start: Math.max(start, now), end, category: "forecast", label });
  }
  return bars;
}

/**
 * "Fit" shows the present runs, in no more than the two months that the calendar gives at once.
 * @type {(items: Item[], now: number) => Range}
 */
function visibleRange(items, now) {
  const length = RANGES.get(route.range);
  let start = now - (length ?? 0) / 2;
  let end = now + (length ?? 0) / 2;
  if (!length) {
    for (const { upgrade } of items) {
      if (upgrade.startedAt) start = Math.min(start, Date.parse(upgrade.startedAt));
      if (upgrade.expectedEnd) end = Math.max(end, Date.parse(upgrade.expectedEnd));
    }
    start = Math.max(start, now - 21 * DAY);
    end = Math.min(end, now + 33 * DAY);
    const margin = Math.max(3000, (end - start) * 0.04);
    start -= margin;
    end += margin;
  }
  const shift = (view.shift * (end - start)) / 2;
  return { start: start + shift, end: end + shift };
}

/** @type {(range: Range, part: Range, props: Props, ...children: Child[]) => Child} */
function positionedSpan(range, part, props, ...children) {
  if (part.end < range.start || part.start > range.end) return false;
  const at = (/** @type {number} */ time) => Math.min(1, Math.max(0, (time - range.start) / (range.end - range.start)));
  return h("span", { ...props, vars: { from: at(part.start), to: at(part.end) } }, children);
}

/** @param {Range} range */
function ticks(range) {
  const step = TICK_INTERVALS.find((interval) => (range.end - range.start) / interval <= 9) ?? 14 * DAY;
  /** @type {Child[]} */
  const views = [];
  // Ticks are counted on the wall clock, so that they fall on local hours and midnights.
  const offset = (/** @type {number} */ at) => new Date(at).getTimezoneOffset() * MINUTE;
  for (let wall = Math.ceil((range.start - offset(range.start)) / step) * step; ; wall += step) {
    const at = wall + offset(wall);
    // A label at the very end would be cut off.
    if (at > range.end - (range.end - range.start) * 0.07) return views;
    const label = wall % DAY === 0 ? date(at) : clock(at).slice(0, step < MINUTE ? 8 : 5);
    views.push(positionedSpan(range, { start: at, end: at }, { key: String(at), class: "tick" }, label));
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
  const scope = calendar.scopes.find(
    (candidate) => candidate.rollout === rollout.name && candidate.clusters.includes(upgrade.cluster),
  );
  const covers = (/** @type {string[]} */ streams) => !streams.length || streams.includes(upgrade.stream);
  const open = calendar.windows
    .filter((entry) => scope?.windows?.includes(entry.name) && covers(entry.streams))
    .flatMap((entry) => entry.spans.map(rangeOf));
  const freezes = calendar.freezes.filter(
    ({ name, streams }) => scope?.freezes.includes(name) && (covers(streams) || upgrade.stream === "unknown"),
  );
  const title = `Outside its windows: ${scope?.windows?.join(", ") || "it has none"}`;
  return [
    scope?.windows && gaps(range, open).map((gap) => positionedSpan(range, gap, { class: "closed", title })),
    freezes.map((freeze) =>
      positionedSpan(range, rangeOf(freeze), { class: "freeze", title: `Freeze ${freeze.name}` }),
    ),
  ];
}

/** @type {(key: string, label: Child, ...track: Child[]) => View} */
const lane = (key, label, ...track) =>
  h("div", { key, class: "lane" }, h("div", { class: "name" }, label), h("div", { class: "track" }, track));

/** @type {(range: Range, calendar: Calendar) => Child} */
function calendarLanes(range, { windows, freezes }) {
  /** @type {(kind: string, name: string, spans: Span[]) => Child} */
  const laneOf = (kind, name, spans) => {
    const title = (/** @type {Span} */ span) => `${name}\n${fullTime(span.start)} to ${fullTime(span.end)}`;
    const parts = spans.map((span) =>
      positionedSpan(range, rangeOf(span), { class: `${kind} band`, title: title(span) }),
    );
    const label = [h("span", { class: "muted" }, humanize(kind)), ` ${name}`];
    return parts.some(Boolean) && lane(`${kind} ${name}`, label, parts);
  };
  return [
    windows.map((entry) => laneOf("window", entry.name, entry.spans)),
    [...groupBy(freezes, (freeze) => freeze.name)].map(([name, spans]) => laneOf("freeze", name, spans)),
  ];
}

/** @type {(range: Range, cluster: string, bar: Bar) => Child} */
function barView(range, cluster, bar) {
  const title = `${cluster}\n${bar.label}\n${fullTime(bar.start)} to ${fullTime(bar.end)}`;
  const props = { key: bar.key, class: `bar ${bar.category}`, title, role: "img", "data-test": "bar" };
  const onclick = () => navigate({ cluster });
  return positionedSpan(range, bar, { ...props, onclick }, bar.category !== "forecast" && icon(bar.category));
}

/** @param {Partial<typeof view>} change */
const changeView = (change) => () => {
  Object.assign(view, change);
  redraw();
};

/** @param {Range} range */
function controls(range) {
  const choose = (/** @type {string} */ name) => () => {
    view.shift = 0;
    navigate({ range: name });
  };
  const ranges = ["fit", ...RANGES.keys()].map((name) =>
    button(humanize(name), choose(name), { "aria-pressed": String(route.range === name) }),
  );
  return h(
    "header",
    {},
    h("h2", {}, "Timeline"),
    h(
      "span",
      { class: "muted grow", title: fullTime(range.start) },
      `${shortTime(range.start)} to ${shortTime(range.end)}`,
    ),
    h(
      "div",
      { class: "joined" },
      button("‹", changeView({ shift: view.shift - 1 }), { "aria-label": "Earlier" }),
      button("Now", changeView({ shift: 0 })),
      button("›", changeView({ shift: view.shift + 1 }), { "aria-label": "Later" }),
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
  const first = view.first + 1;
  const last = Math.min(rows, view.first + ROWS_PER_PAGE);
  return h(
    "div",
    { class: "pager" },
    h(
      "p",
      { class: "legend grow" },
      keys.map(([kind, label]) => h("span", {}, h("i", { class: `swatch ${kind}` }), label)),
    ),
    rows > ROWS_PER_PAGE && [
      h("span", { class: "muted" }, `${number(first)}–${number(last)} of ${number(rows)}`),
      button("Previous", changeView({ first: view.first - ROWS_PER_PAGE }), { disabled: first === 1 }),
      button("Next", changeView({ first: view.first + ROWS_PER_PAGE }), { disabled: last === rows }),
    ],
  );
}

/**
 * The rows to draw, ordered by start time. After a change of filter, the page starts at the first unfinished upgrade.
 * @type {(fleet: Fleet, items: Item[]) => Item[]}
 */
function pageOf({ status }, items) {
  const startTime = (/** @type {Item} */ { upgrade }) =>
    Date.parse(upgrade.startedAt ?? upgrade.expectedStart ?? "") || Number.MAX_SAFE_INTEGER;
  const rows = items
    .map((item) => ({ item, rank: status.rollouts.indexOf(item.rollout), startTime: startTime(item) }))
    .sort((a, b) => a.rank - b.rank || a.startTime - b.startTime)
    .map((row) => row.item);
  const filter = `${route.q} ${route.rollout} ${route.show}`;
  const wanted = filter === view.filter ? view.first : rows.findIndex((item) => item.upgrade.expectedEnd);
  const first = Math.max(0, Math.min(wanted, rows.length - ROWS_PER_PAGE));
  Object.assign(view, { filter, first });
  return rows.slice(first, first + ROWS_PER_PAGE);
}

/** @param {Fleet} fleet */
export function timeline(fleet) {
  const items = filtered(fleet);
  const now = Date.now();
  const range = visibleRange(items, now);
  // Whole days, so that the query stays the same while the axis creeps on.
  const day = (/** @type {number} */ days) => new Date(days * DAY).toISOString();
  const calendar = readCalendar({ from: day(Math.floor(range.start / DAY)), to: day(Math.ceil(range.end / DAY)) });
  const pastAttempts = readAttempts({ only: "attempts", limit: MAX_ATTEMPTS, rollout: route.rollout });
  const attempts = groupBy(
    pastAttempts.value?.attempts ?? [],
    (attempt) => `${attempt.rollout} ${attempt.cluster} ${attempt.target}`,
  );

  const rows = pageOf(fleet, items);
  const row = (/** @type {Item} */ item) => {
    const { cluster, phase } = item.upgrade;
    const bars = barsOf(item, attempts.get(item.key) ?? [], now).map((bar) => barView(range, cluster, bar));
    const note = !bars.some(Boolean) && h("span", { class: "note" }, humanize(item.mainWait.reason || phase));
    const background = calendar.value && backdrop(range, calendar.value, item);
    return lane(item.key, [icon(item.category), clusterLink(cluster)], background, bars, note);
  };
  const groups = [...groupBy(rows, (item) => item.rollout.name)].map(([name, group]) =>
    h("section", { key: name }, h("h3", {}, `${name} ${group[0].rollout.version}`), group.map(row)),
  );
  const axis = h(
    "div",
    { class: "axis" },
    ticks(range),
    positionedSpan(range, { start: now, end: now }, { class: "now" }, "now"),
  );
  const error = pastAttempts.error ?? calendar.error;
  return [
    filters(fleet),
    h(
      "section",
      { class: "card timeline" },
      controls(range),
      footer(items.length),
      error && h("p", { class: "error" }, `A part of the timeline could not be read. ${error}`),
      pastAttempts.value?.attempts.length === MAX_ATTEMPTS &&
        h("p", { class: "pager muted" }, `Only the latest ${number(MAX_ATTEMPTS)} attempts are drawn.`),
      items.length
        ? h("div", { class: "chart" }, axis, calendar.value && calendarLanes(range, calendar.value), groups)
        : empty("Nothing matches."),
    ),
  ];
}
