// Shows a Markup widget's tree. Text enters the page only as text nodes and attribute values, never as markup.
function built(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const element = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes ?? {})) element.setAttribute(name, value);
  for (const child of node.children ?? []) element.append(built(child));
  element.node = node;
  if (node.plot) element.classList.add("wb-plot");
  if (node.action) element.classList.add("wb-acts");
  return element;
}

function nearest(element, has) {
  while (element && !has(element)) element = element.parentElement;
  return element;
}

// The elements that `selector` finds, each under a key that finds it again after a redraw.
function keyed(root, selector, describe) {
  const counts = new Map();
  return [...root.querySelectorAll(selector)].map((element) => {
    const name = describe(element);
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${counts.get(name)} ${name}`, element];
  });
}

const scrollers = (root) => keyed(root, ".wb-scroll, .wb-grid", (box) => box.ariaLabel ?? "");
const openers = (root) => keyed(root, ".wb-opener", (button) => (button.textContent ? "" : button.parentElement.textContent));

function render({ model, el }) {
  const tip = Object.assign(document.createElement("div"), { className: "wb-tip mathjax_ignore", role: "tooltip" });
  let drawnAt = 0;
  let pointer = null;
  let pointed = null;
  let press = null; // while the pointer is down, the tree stays as it is, and a click means the cell where it went down
  const within = (box, { clientX, clientY }) => {
    const { left, top } = box.getBoundingClientRect();
    return [clientX - left + box.scrollLeft, clientY - top + box.scrollTop];
  };
  const point = (event) => {
    pointer = event;
    const under = event && document.elementFromPoint(event.clientX, event.clientY);
    const target = el.contains(under) && nearest(under, (each) => each.tipAt || each.node?.tip);
    if (pointed !== target) pointed?.tipAt?.(-1e6, -1e6);
    pointed = target;
    tip.textContent = target ? (target.tipAt?.(...within(target, event)) ?? target.node.tip) : "";
    if (!tip.textContent) return tip.remove();
    document.body.append(tip);
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  };
  const draw = () => {
    drawnAt = el.clientWidth;
    if (!drawnAt) return; // hidden, or not yet in the page
    const boxes = [...el.querySelectorAll(".wb-plot")];
    const widths = boxes.map((box) => box.clientWidth);
    boxes.forEach((box, at) => PLOTS[box.node.plot.kind](box, box.node.plot, widths[at]));
  };
  const show = () => {
    if (press) return void (press.isOverdue = true);
    const key = (element) => JSON.stringify(element.node?.action);
    const hadFocus = el.contains(document.activeElement);
    const [focused, goOnTyping] = [hadFocus && key(document.activeElement), keepTyping(el)];
    const scrolled = new Map(scrollers(el).map(([name, box]) => [name, [box.scrollLeft, box.scrollTop]]));
    const opened = new Map(openers(el).map(([name, button]) => [name, button.ariaExpanded]));
    el.style.minHeight = `${el.offsetHeight}px`; // so that the notebook does not scroll while the plots are empty
    el.replaceChildren(...model.get("tree").map(built));
    for (const [name, button] of openers(el)) button.ariaExpanded = opened.get(name) ?? "false";
    draw();
    el.style.minHeight = "";
    for (const [name, box] of scrollers(el)) if (scrolled.has(name)) box.scrollTo(...scrolled.get(name));
    if (focused) [...el.querySelectorAll("button, input")].find((each) => key(each) === focused)?.focus({ preventScroll: true });
    goOnTyping();
    // A key that is meant for the panel must not reach the notebook, where it could delete a cell.
    if (hadFocus && !el.contains(document.activeElement)) el.closest(".wb-keyed")?.focus({ preventScroll: true });
    point(pointer);
  };
  const cellUnder = (event) => {
    const box = nearest(event.target, (each) => each.cellAt);
    return box?.cellAt(...within(box, event));
  };
  const hold = (event) => {
    if (event.button !== 0) return;
    const own = (press = { cell: cellUnder(event), isOverdue: press?.isOverdue });
    afterRelease(() => {
      if (press !== own) return;
      press = null;
      if (own.isOverdue) show();
    });
  };
  const click = (event) => {
    if (event.target.matches(".wb-opener")) return (event.target.ariaExpanded = event.target.ariaExpanded !== "true");
    const target = nearest(event.target, (each) => each.node?.action || each.node?.copy);
    if (target?.node.copy) return navigator.clipboard.writeText(target.node.copy);
    const cell = target?.cellAt ? (press ? press.cell : cellUnder(event)) : [];
    if (target && cell) model.send([...target.node.action, ...cell]);
  };
  const download = ({ name }, [content]) => {
    const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(new Blob([content])), download: name });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  };

  // The parts around it may not be in the page yet.
  const reveal = () => setTimeout(() => el.scrollIntoView({ behavior: "smooth", block: "start" }), 300);
  const receive = (message, buffers) => (message.reveals ? reveal() : download(message, buffers));

  el.classList.add("wb-markup", "mathjax_ignore");
  keepClicks();
  el.addEventListener("pointerdown", hold);
  el.addEventListener("pointerdown", (event) => pickByDragging(event, (action) => model.send(action)));
  el.addEventListener("click", click);
  el.addEventListener("pointermove", point);
  el.addEventListener("pointerleave", () => point(null));
  model.on("change:tree", show);
  model.on("msg:custom", receive);
  const sendTyped = followTyping(el, (action) => model.send(action));
  const sizes = new ResizeObserver(() => {
    takeKeys(el.closest(".wb-keyed")); // only now is it in the page
    if (el.clientWidth !== drawnAt) press ? show() : draw();
  });
  sizes.observe(el);
  show();
  model.send(["viewed", 1]);
  return () => {
    sizes.disconnect();
    tip.remove();
    model.off("change:tree", show);
    model.off("msg:custom", receive);
    try {
      sendTyped();
      model.send(["viewed", -1]);
    } catch {
      // The widget is closed already.
    }
  };
}

export default { render };
