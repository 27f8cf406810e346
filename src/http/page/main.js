// Puts the page together.

import { attention, troubles } from "./attention.js";
import { detail } from "./detail.js";
import { byId, h, patch } from "./dom.js";
import { events } from "./events.js";
import { stamp, words } from "./format.js";
import { grid } from "./grid.js";
import { followDetail, listenToKeys } from "./keys.js";
import { keepFresh } from "./live.js";
import { login, signOut } from "./login.js";
import { button, empty, mark, prose } from "./parts.js";
import { go, redraw, route, start, state } from "./state.js";
import { steer } from "./steer.js";
import { timeline } from "./timeline.js";

/** @import { Child, View } from "./dom.js" */

const TABS = new Map(Object.entries({ fleet: grid, timeline, events }));
const THEMES = ["auto", "light", "dark"];
const THEME = "fleetup.theme";

const theme = () => localStorage.getItem(THEME) ?? "auto";

function nextTheme() {
  localStorage.setItem(THEME, THEMES[(THEMES.indexOf(theme()) + 1) % THEMES.length]);
  redraw();
}

function header() {
  const { fleet, identity, outage } = state;
  const tabs = [...TABS.keys()].map((tab) =>
    button(words(tab), () => go({ tab }), {
      class: "tab",
      "aria-current": route.tab === tab && "page",
      "data-test": `tab-${tab}`,
    }),
  );
  return [
    h("span", { class: "brand" }, h("img", { src: "assets/logo.svg", alt: "", width: 24, height: 24 }), "fleetup"),
    h("nav", { class: "grow" }, fleet && tabs),
    fleet && h("span", { class: outage ? "pulse failed" : "pulse done" }, outage ? "Offline" : "Live"),
    button(`Theme: ${theme()}`, nextTheme, { class: "button quiet" }),
    identity &&
      button("Sign out", signOut, { class: "button quiet", title: `Token ${identity.name} (${identity.role})` }),
    fleet && !fleet.status.paused && steer({ verb: "pause" }, { "data-test": "pause-all" }, "Pause all"),
  ];
}

/** @type {(standing: string, title: string, text: Child, action?: Child) => View} */
const banner = (standing, title, text, action) =>
  h(
    "div",
    { class: `banner ${standing}`, role: "alert" },
    mark(standing),
    h("p", { class: "grow" }, h("strong", {}, title), " ", text),
    action,
  );

function banners() {
  const { fleet, outage, readAt } = state;
  const { paused, fleetError } = fleet?.status ?? {};
  const resume = steer({ verb: "resume" }, { "data-test": "resume-all" }, "Resume all");
  const note = paused && `By ${paused.by} at ${stamp(paused.at)}${paused.reason ? `: ${paused.reason}` : "."}`;
  return [
    outage && banner("failed", outage, [fleet && `This is how things stood at ${stamp(readAt)}. `, "Trying again."]),
    paused && banner("held", "Everything is paused, automatic rollbacks too.", note, resume),
    fleetError && banner("stuck", "The fleet file on disk is not in force.", prose(fleetError)),
  ];
}

function draw() {
  const { fleet, needsLogin, outage } = state;
  const stuck = fleet ? troubles(fleet).clusters : 0;
  document.title = `${outage ? "(offline) " : stuck ? `(${stuck}) ` : ""}fleetup`;
  document.documentElement.dataset.theme = theme();
  patch(byId("header"), header());
  patch(byId("main"), [
    banners(),
    needsLogin && login(),
    fleet ? [attention(fleet), (TABS.get(route.tab) ?? grid)(fleet)] : !needsLogin && !outage && empty("Loading…"),
  ]);
  patch(byId("side"), [fleet && route.cluster && detail(fleet, route.cluster)]);
  followDetail();
}

start(draw);
listenToKeys();
keepFresh();
