// Shows a PlainText widget. Text enters the page only through textContent, so it is never read as markup.
function render({ model, el }) {
  const show = () => {
    const atEnd = el.scrollHeight - el.scrollTop - el.clientHeight < 8;
    const spans = model.get("spans").map(([text, style]) => {
      const span = document.createElement("span");
      span.textContent = text;
      span.className = style;
      return span;
    });
    el.replaceChildren(...spans);
    if (atEnd) el.scrollTop = el.scrollHeight; // follow a stream, unless the reader has scrolled up
  };
  el.classList.add("wb-text");
  if (model.get("role")) el.setAttribute("role", model.get("role"));
  model.on("change:spans", show);
  show();
}

export default { render };
