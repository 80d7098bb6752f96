// Shows a Markup widget's tree. Text enters the page only as text nodes and attribute values, never as markup.
function built(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const element = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes ?? {})) element.setAttribute(name, value);
  for (const child of node.children ?? []) element.append(built(child));
  element.node = node;
  if (node.plot) element.classList.add("wb-plot");
  return element;
}

function nearest(element, has) {
  while (element && !has(element)) element = element.parentElement;
  return element;
}

function render({ model, el }) {
  const tip = Object.assign(document.createElement("div"), { className: "wb-tip mathjax_ignore", role: "tooltip" });
  let drawnAt = 0;
  let pointer = null;
  let pointed = null;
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
    const key = (element) => JSON.stringify(element.node?.action);
    const focused = el.contains(document.activeElement) && key(document.activeElement);
    const scrolled = [...el.querySelectorAll(".wb-scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
    el.style.minHeight = `${el.offsetHeight}px`; // so that the notebook does not scroll while the plots are empty
    el.replaceChildren(...model.get("tree").map(built));
    draw();
    el.style.minHeight = "";
    el.querySelectorAll(".wb-scroll").forEach((box, at) => box.scrollTo(...(scrolled[at] ?? [0, 0])));
    if (focused) [...el.querySelectorAll("button, input")].find((each) => key(each) === focused)?.focus({ preventScroll: true });
    point(pointer);
  };
  const click = (event) => {
    const target = nearest(event.target, (each) => each.node?.action || each.node?.copy);
    if (target?.node.copy) return navigator.clipboard.writeText(target.node.copy);
    const cell = target?.cellAt ? target.cellAt(...within(target, event)) : [];
    if (target && cell) model.send([...target.node.action, ...cell]);
  };
  const download = ({ name }, [content]) => {
    const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(new Blob([content])), download: name });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  };

  el.classList.add("wb-markup", "mathjax_ignore");
  el.addEventListener("click", click);
  el.addEventListener("pointermove", point);
  el.addEventListener("pointerleave", () => point(null));
  model.on("change:tree", show);
  model.on("msg:custom", download);
  const sizes = new ResizeObserver(() => el.clientWidth !== drawnAt && draw());
  sizes.observe(el);
  show();
  model.send(["viewed", 1]);
  return () => {
    sizes.disconnect();
    tip.remove();
    model.off("change:tree", show);
    model.off("msg:custom", download);
    try {
      model.send(["viewed", -1]);
    } catch {
      // The widget is closed already.
    }
  };
}

export default { render };
