// Formats numbers, times and names for display.

export const MINUTE = 60_000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

const NUMBER = new Intl.NumberFormat("en");
const FULL_TIME = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" });
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATE = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

/** @param {number} value */
export const number = (value) => NUMBER.format(value);

/** @type {(amount: number, noun: string) => string} */
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @param {string} name such as `WaitingForSlot` or `control_plane` */
export function humanize(name) {
  const spaced = name.replace(/(?<=[a-z])(?=[A-Z])|_/g, " ");
  return spaced.charAt(0).toUpperCase() + spaced.slice(1).toLowerCase();
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < MINUTE) return `${Math.max(0, Math.round(ms / 1000))} s`;
  const [days, hours, minutes] = [ms / DAY, (ms % DAY) / HOUR, (ms % HOUR) / MINUTE].map(Math.floor);
  if (days) return hours ? `${days} d ${hours} h` : `${days} d`;
  if (hours) return minutes ? `${hours} h ${minutes} min` : `${hours} h`;
  return `${minutes} min`;
}

/** @param {string | number} at */
export function relative(at) {
  const ahead = new Date(at).getTime() - Date.now();
  if (Math.abs(ahead) < 1000) return "now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

/** @param {string | number} at */
export const fullTime = (at) => FULL_TIME.format(new Date(at));

/** @param {string | number} at */
export const clock = (at) => CLOCK.format(new Date(at));

/** @param {string | number} at */
export const date = (at) => DATE.format(new Date(at));

/** @param {string | number} at */
export const shortTime = (at) =>
  new Date(at).toDateString() === new Date().toDateString() ? clock(at) : `${date(at)} ${clock(at).slice(0, 5)}`;
