// Typing in a Markup's text fields, and the keys of a panel.
const isField = (element) => Boolean(element?.node?.typed);
const markUnheard = (field) => field.classList.toggle("wb-unheard", field.value.trim() !== field.defaultValue);

// Sends a field's action with its text, once typing pauses or the field is left. The action is that of the field that
// was typed in, even if a redraw has replaced it since.
function followTyping(el, send) {
  let timer = null;
  let unsent = null;
  const flush = () => {
    clearTimeout(timer);
    if (unsent) send(unsent);
    unsent = null;
  };
  const typed = ({ target, isComposing }) => {
    if (!isField(target)) return;
    markUnheard(target);
    if (unsent && JSON.stringify(unsent.slice(0, -1)) !== JSON.stringify(target.node.typed)) flush();
    clearTimeout(timer);
    unsent = [...target.node.typed, target.value];
    if (!isComposing) timer = setTimeout(flush, Number(target.dataset.pause));
  };
  el.addEventListener("input", typed);
  el.addEventListener("compositionend", typed);
  el.addEventListener("focusout", () => setTimeout(() => isField(document.activeElement) || flush()));
  el.addEventListener("keydown", ({ target, key, isComposing }) => {
    if (!isField(target) || isComposing || !["Enter", "Escape"].includes(key)) return;
    flush();
    if (key === "Enter") send(["entered", ...target.node.typed]);
    setTimeout(() => el.closest(".wb-keyed")?.focus({ preventScroll: true }));
  });
  return flush;
}

// Call it before a redraw. The function that it gives puts back the text and the caret of the field that has the focus.
function keepTyping(el) {
  const old = document.activeElement;
  if (!el.contains(old) || !isField(old)) return () => {};
  const { value, selectionStart, selectionEnd } = old;
  return () => {
    const same = (each) => JSON.stringify(each.node.typed) === JSON.stringify(old.node.typed);
    const field = [...el.querySelectorAll("input")].find(same);
    if (!field) return;
    field.value = value;
    markUnheard(field);
    field.focus({ preventScroll: true });
    field.setSelectionRange(selectionStart, selectionEnd);
  };
}

// While the focus is in this panel, a key presses or enters the control that names it. The notebook does not hear
// plain keys then, since they would delete and move its cells.
function takeKeys(panel) {
  if (!panel) return;
  panel.tabIndex = 0;
  if (document.wbTakesKeys) return; // one listener serves all panels of a page
  document.wbTakesKeys = true;
  const pressed = (event) => {
    const { target, key } = event;
    const own = target.closest?.(".wb-keyed");
    const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && key === "Enter"));
    if (!own || !target.toggleAttribute("data-lm-suppress-shortcuts", isPlain)) return;
    const named = (each) => each.getAttribute("aria-keyshortcuts").split(" ").includes(key);
    const control = [...own.querySelectorAll("[aria-keyshortcuts]")].find(named);
    if (!control || target.matches("input, select")) return;
    event.preventDefault();
    if (isField(control)) control.select();
    control[isField(control) ? "focus" : "click"]();
  };
  addEventListener("keydown", pressed, true); // on the window, so before the notebook's
}
