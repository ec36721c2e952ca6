// How far behind the hub's readers and the journal's consumers are.

import { h } from "../lib/dom.js";
import { count, counted, duration } from "../lib/format.js";
import { resource } from "../lib/resources.js";
import { empty, notice, waitingFor } from "../parts/notices.js";
import { table } from "../parts/table.js";
import { inline } from "../parts/text.js";

const COLUMNS = [
  ["Name", "main", (row) => h("span.clip", inline(row.name))],
  ["Events behind", "number long", (row) => count(row.events_behind)],
  ["Time behind", "number long", (row) => duration(row.seconds_behind == null ? null : row.seconds_behind * 1000)],
];

const section = (title, meaning, rows) =>
  h("section.card.titled", h("header", h("h2", title), h("span.muted", meaning)),
    rows.length ? table(title, COLUMNS, rows) : empty(`No ${title.toLowerCase()}`));

export function lag() {
  // A reader moves on without any new event.
  const answer = resource("api/lag", { renew: "always" });
  if (!answer.data) return waitingFor(answer);
  const { readers, consumers, unsaved_rings } = answer.data;
  return h("div.column.flowing.narrow",
    unsaved_rings > 0
      && notice("warn", `Events that are not in the journal yet wait in ${counted(unsaved_rings, "ring")}.`),
    section("Readers", "Attached to the hub now", readers),
    section("Consumers", "Of the journal, as of their last commit", consumers));
}
