// A double click on a button, or a double Enter, is one press.
// Its second half would ask again, or hit whatever has taken the place of a removed question.

const DOUBLE_PRESS_MILLISECONDS = 500;

let wasOnButton = false;
let lastEnter = -Infinity;

function drop(event) {
  event.preventDefault();
  event.stopPropagation();
}

function onMouse(event) {
  if (event.detail === 1) wasOnButton = Boolean(event.target.closest("button"));
  if (event.detail > 1 && wasOnButton) drop(event);
}

function onKey(event) {
  const isPress = event.key === "Enter" && (event.ctrlKey || event.metaKey || event.target.matches("button, input"));
  if (isPress && event.timeStamp - lastEnter < DOUBLE_PRESS_MILLISECONDS) drop(event);
  lastEnter = isPress ? event.timeStamp : -Infinity;
}

addEventListener("mousedown", onMouse, true);
addEventListener("click", onMouse, true);
addEventListener("keydown", onKey, true);
addEventListener("input", () => (lastEnter = -Infinity));
