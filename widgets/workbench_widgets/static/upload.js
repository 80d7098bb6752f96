// Jupyter drops the connection at a message of over 10 MB, so a file goes in pieces.
const PIECE = 4_000_000;

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = Object.assign(document.createElement("button"), { className: "jupyter-button", textContent: "Upload…" });
  let file = null;
  button.onclick = () => input.click();
  input.onchange = () => {
    [file] = input.files;
    input.value = ""; // or the same file could not be chosen again
    if (file) model.send({ name: file.name, size: file.size });
  };
  const sendFrom = async (start) => {
    if (file) model.send({ start }, undefined, [await file.slice(start, start + PIECE).arrayBuffer()]);
  };
  const answer = ({ next }) => (next === null ? (file = null) : sendFrom(next));
  model.on("msg:custom", answer);
  el.append(button, input);
  return () => model.off("msg:custom", answer);
}

export default { render };
