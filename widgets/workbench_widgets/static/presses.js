// A person holds a click for about 100 ms, and the browser drops it if the control has moved or was replaced by then.
const PRESSABLE = ".wb-panel :is(button, label, [type=checkbox], .wb-acts)";
const SLIP = 6; // pixels that a pointer may move and still be clicking

// Clicks a control that the page moved away from under a resting pointer. One listener serves all panels of a page.
function keepClicks() {
  if (document.wbKeepsClicks) return;
  document.wbKeepsClicks = true;
  let pressed = null;
  const press = (event) => (pressed = event.button === 0 && { control: event.target.closest?.(PRESSABLE), at: event });
  const release = (event) => {
    const { control, at } = pressed || {};
    pressed = null;
    if (!control || Math.hypot(event.clientX - at.clientX, event.clientY - at.clientY) > SLIP) return;
    if (!control.contains(document.elementFromPoint(event.clientX, event.clientY))) control.click();
  };
  addEventListener("pointerdown", press, true);
  addEventListener("pointerup", release, true);
}

// Calls `done` once the press that has just begun is over, and its click has been handled.
function afterRelease(done) {
  const over = new AbortController();
  const check = (event) => {
    if (event.buttons) return;
    over.abort();
    setTimeout(done);
  };
  for (const type of ["pointerup", "pointercancel", "pointermove"]) addEventListener(type, check, { capture: true, signal: over.signal });
}
