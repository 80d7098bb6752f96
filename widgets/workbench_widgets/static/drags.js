// Lets a pointer pick a run of the children of an element that has `drag`. `send` gets that action, the first and the last.
function pickByDragging(event, send) {
  const box = event.target.parentElement;
  if (event.button !== 0 || !box?.node?.drag) return;
  const items = [...box.children];
  const anchor = items.indexOf(event.target);
  let ends = [anchor, anchor];
  const mark = () => items.forEach((item, at) => item.classList.toggle("wb-picked", ends[0] <= at && at <= ends[1]));
  const move = ({ clientX, clientY }) => {
    const at = items.indexOf(document.elementFromPoint(clientX, clientY)); // between and beside them, the run stays
    if (at >= 0) ends = [Math.min(anchor, at), Math.max(anchor, at)];
    mark();
  };
  mark();
  addEventListener("pointermove", move);
  afterRelease(() => {
    removeEventListener("pointermove", move);
    send([...box.node.drag, ...ends]);
  });
}
