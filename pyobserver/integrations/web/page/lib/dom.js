// Describes elements, and changes the document to match. Strings enter it only as text nodes.

const isProps = (value) => value?.constructor === Object && !("tag" in value);
const isShown = (child) => child || child === 0;

// h("a.row.chosen", { href }, ...children). Children may be nested, and empty ones are left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, ...props } = isProps(children[0]) ? children.shift() : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag, key: `${selector} ${key ?? ""}`, props, children };
}

// A node that stays is neither moved nor rewritten, so it keeps focus, selection and scroll.
export function patch(parent, children) {
  const held = new Map([...parent.childNodes].map((node) => [node.place, node]));
  const wanted = withPlaces(children);
  for (const [place, node] of held) if (!wanted.has(place)) node.remove();
  let next = parent.firstChild;
  for (const [place, child] of wanted) {
    const node = held.get(place) ?? Object.assign(create(child), { place });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (child.tag) update(node, child);
    else setText(node, String(child));
  }
}

// A child's place is its key, and how many of its siblings had that key before it.
function withPlaces(children) {
  const counts = new Map();
  return new Map(children.flat(Infinity).filter(isShown).map((child) => {
    counts.set(child.key, (counts.get(child.key) ?? 0) + 1);
    return [`${counts.get(child.key)} ${child.key}`, child];
  }));
}

const create = ({ tag }) => (tag ? document.createElement(tag) : document.createTextNode(""));

function setText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function update(node, description) {
  if (node.description === description) return;
  const { props, children } = description;
  const old = node.description?.props ?? {};
  node.description = description;
  patch(node, children);
  for (const name of Object.keys({ ...old, ...props })) {
    if (props[name] !== old[name]) setProp(node, name, props[name]);
  }
}

function setProp(node, name, value) {
  if (name.startsWith("on")) node[name] = value;
  else if (name === "value") node.value = value ?? "";
  // The content security policy forbids the attribute `style`, and allows the property.
  else if (name === "style") node.style.cssText = value ?? "";
  else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
  else node.setAttribute(name, value);
}

export function holdsSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}
