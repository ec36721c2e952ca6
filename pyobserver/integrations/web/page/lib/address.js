// The view, its filters and the chosen run, kept in the address as #/view?name=value.

let view, params, listener;

function read() {
  const [, name, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  [view, params] = [name || "runs", new URLSearchParams(query)];
}

export function toQuery(values) {
  const pairs = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export const address = {
  get view() {
    return view;
  },
  get: (name) => params.get(name) ?? "",
  pick: (names) => Object.fromEntries(names.map((name) => [name, address.get(name)])),
};

export const linkTo = (name, values = {}) => `#/${name}${toQuery(values)}`;

// The present address with some values changed. An empty value is taken out.
// A reader who chooses a run, or a row of one, no longer follows the newest.
export function linkWith(changes) {
  const choice = ("run" in changes || "at" in changes) && { follow: "" };
  return linkTo(view, { ...Object.fromEntries(params), ...choice, ...changes });
}

export function go(link, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link);
  read();
  listener();
}

export function onNavigation(callback) {
  listener = callback;
  addEventListener("popstate", () => {
    read();
    listener();
  });
}

read();
