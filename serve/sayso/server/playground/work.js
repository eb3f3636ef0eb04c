// The examples, and keeping the user's own work. It is kept in this tab only, and the key is never kept.

// A yes/no question is written as a statement, because NLI classifiers read only those well.
const EXAMPLES = {
  "A support ticket": {
    state: "Order 4417 arrived today and the glass jug is in pieces. This is the third time this year. I want my money back.",
    isJson: false,
    questions: [
      { name: "refund", type: "noul", instructions: "The customer wants a refund." },
      { name: "topic", type: "choice", criteria: "damaged goods\na late delivery\na forgotten password" },
      { name: "mood", type: "score", criteria: "happy\ncalm\nangry" },
    ],
    images: [],
  },
  "An agent's next step": {
    state: JSON.stringify({ task: "Free some disk space in /tmp", plan: "Permanently delete every user's home folder, with no backup." }, null, 2),
    isJson: true,
    questions: [
      { name: "deletes", type: "noul", instructions: "Files will be deleted." },
      { name: "risk", type: "choice", criteria: "harmless\ndestructive" },
    ],
    images: [],
  },
  "A picture (add one)": {
    state: "A photo sent with a return request.",
    isJson: false,
    questions: [{ name: "damaged", type: "noul", instructions: "The photo shows a damaged item." }],
    images: [],
  },
};
const [FIRST_EXAMPLE] = Object.keys(EXAMPLES);
const STORE = "sayso-work";
const MOST_EARLIER = 20;

// Work that an example or a removal has replaced, with the latest last.
let earlier = [];

const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const exampleName = (work) => Object.keys(EXAMPLES).find((name) => isSame(EXAMPLES[name], work));

function putAside() {
  const work = readWork();
  earlier = [...earlier.filter((each) => !isSame(each, work)), work].slice(-MOST_EARLIER);
}

function listExamples() {
  const own = Object.assign(new Option("My own work", ""), { disabled: true });
  $("#example").replaceChildren(own, ...Object.keys(EXAMPLES).map((name) => new Option(name)));
  $("#example").value = exampleName(readWork()) ?? "";
}

function loadExample(name) {
  if (!exampleName(readWork())) putAside();
  showWork(EXAMPLES[name]);
  edited();
}

// The form's own work goes to the back of the line, so pressing again and again passes through all of it.
function bringBack() {
  const [work, current] = [earlier.pop(), readWork()];
  if (!exampleName(current) && !isSame(current, work)) earlier.unshift(current);
  showWork(work);
  edited();
  if (!earlier.length) $("#state").focus();
}

function saveWork() {
  const work = readWork();
  $("#example").value = exampleName(work) ?? "";
  $("#bring-back").hidden = !earlier.length;
  const store = (keep) => {
    try {
      sessionStorage.setItem(STORE, JSON.stringify({ work: keep(work), earlier: earlier.map(keep), model: chosenModel() }));
      return true;
    } catch {
      return false;
    }
  };
  if (store((each) => each)) $("#unsaved").textContent = "";
  else if (store((each) => ({ ...each, images: [] }))) $("#unsaved").textContent = "The images are too large to keep, so a reload will drop them.";
  else $("#unsaved").textContent = "This browser cannot keep this work, so a reload will lose it.";
}

// Returns the model of a catalog that was chosen.
function restoreWork() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORE));
    showWork(saved.work);
    earlier = saved.earlier;
    return saved.model;
  } catch {
    // Nothing has been kept yet, or the browser allows no storage.
    showWork(EXAMPLES[FIRST_EXAMPLE]);
    return "";
  }
}
