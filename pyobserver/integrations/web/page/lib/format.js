// Writes numbers and times. What the server does not know is a dash, and never a zero.

export const UNKNOWN = "–";
export const ZONE = "UTC";

const ifKnown = (format) => (value) => (value == null ? UNKNOWN : format(value));
const numbers = (options) => new Intl.NumberFormat("en", options).format;
const dollars = { style: "currency", currency: "USD" };
const cents = numbers(dollars);
const fractionsOfCents = numbers({ ...dollars, minimumFractionDigits: 4 });

export const count = ifKnown(numbers());
export const compact = ifKnown(numbers({ notation: "compact", maximumFractionDigits: 1 }));
export const roughCost = numbers({ ...dollars, maximumSignificantDigits: 2 });

export const cost = ifKnown((value) => {
  if (value >= 1 || value === 0) return cents(value);
  return value >= 0.001 ? fractionsOfCents(value) : roughCost(value);
});

export const duration = ifKnown((ms) => {
  if (ms < 999.5) return `${ms < 10 ? +ms.toFixed(1) : Math.round(ms)} ms`;
  if (ms < 60e3) return `${(ms / 1e3).toFixed(1)} s`;
  if (ms < 3600e3) return `${(ms / 60e3).toFixed(1)} min`;
  return ms < 172800e3 ? `${(ms / 3600e3).toFixed(1)} h` : `${(ms / 86400e3).toFixed(1)} days`;
});

export const isoTime = (ms) => new Date(ms).toJSON() ?? "";
export const time = ifKnown((ms) => isoTime(ms).slice(0, 19).replace("T", " "));
export const zonedTime = ifKnown((ms) => `${time(ms)} ${ZONE}`);

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const shortId = (id) => (id.length > 14 ? `…${id.slice(-8)}` : id);

// A sum that leaves out unpriced model calls is only a lower bound.
export const totalCost = (sums) => (sums.cost != null && sums.unpriced_calls ? "≥\u00a0" : "") + cost(sums.cost);
