// Tokens are a user's text: they enter the page as text nodes, and never as markup.

const KINDS = {
  encoder: {
    about: "How each token of the source attends to the source.",
    queries: "Queries: the source",
    keys: "Keys: the source",
  },
  decoder: {
    about: "How the decoder attends to its output so far, as it predicts each token.",
    queries: "Queries: the token being predicted",
    keys: "Keys: the tokens read so far",
  },
  cross: {
    about: "How the decoder attends to the source, as it predicts each token.",
    queries: "Queries: the token being predicted",
    keys: "Keys: the source",
  },
};
const SIDES = ["queries", "keys"];
const MOST_LABELS = 40; // more do not fit beside the map, nor with a number under each
const RANKED = 5;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const wanted = { ...data.first }; // head 0 is the mean
let shown = {}; // the kind and layer on the page, with that kind's map and that layer's heads
let chosen = { side: "queries", index: 0 };

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const tokensOf = (side) => shown.map[side].tokens;
const tokenNode = (side, index) => element("bdi", {}, tokensOf(side)[index]);
const percent = (weight) => `${(100 * weight).toFixed(1)}%`;
const shade = Math.sqrt; // so that the small weights of a long text still show
const weightAt = (query, key) => shown.weights[query * tokensOf("keys").length + key];

// The reverse of `_packed` in attention_page.py.
async function unpack(text) {
  const packed = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const weights = new Float32Array(bytes.length / 2);
  for (let i = 0; i < weights.length; i++) {
    weights[i] = (bytes[i] + 256 * bytes[weights.length + i]) / data.steps;
  }
  return weights;
}

// Where several weights fall on one pixel it shows the largest, so that no peak is averaged away.
function paint(canvas, weights) {
  const [rows, columns] = SIDES.map((side) => tokensOf(side).length);
  const room = (pixels) => Math.max(1, Math.floor(pixels * devicePixelRatio));
  const height = (canvas.height = Math.min(rows, room(canvas.clientHeight)));
  const width = (canvas.width = Math.min(columns, room(canvas.clientWidth)));
  const peaks = new Float32Array(width * height);
  for (let row = 0; row < rows; row++) {
    const start = Math.floor((row * height) / rows) * width;
    for (let column = 0; column < columns; column++) {
      const pixel = start + Math.floor((column * width) / columns);
      peaks[pixel] = Math.max(peaks[pixel], weights[row * columns + column]);
    }
  }
  const image = new ImageData(width, height);
  const ink = getComputedStyle(canvas).getPropertyValue("--ink").trim().split(" ").map(Number);
  peaks.forEach((peak, pixel) => {
    image.data.set(ink, 4 * pixel);
    image.data[4 * pixel + 3] = 255 * shade(peak);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function paintAll() {
  if (!shown.weights) return;
  const previews = byId("head").querySelectorAll("canvas");
  previews.forEach((canvas, head) => paint(canvas, shown.heads[head]));
  paint(byId("map"), shown.weights);
}

// `choices` holds a value and then its label's content, for each radio button.
function offer(name, choices) {
  const labels = choices.map(([value, ...content]) => {
    const onchange = () => {
      wanted[name] = value;
      update();
    };
    const checked = value === wanted[name];
    const radio = element("input", { type: "radio", name, value, checked, onchange });
    return element("label", {}, ...content, radio);
  });
  byId(name).replaceChildren(...labels);
}

function layOutKind() {
  const { layers } = shown.map;
  const words = KINDS[shown.kind] ?? { about: "", queries: "Queries", keys: "Keys" };
  byId("about").textContent = words.about;
  offer("layer", layers.map((_, layer) => [layer, `${layer + 1}`]));
  offer("head", layers[0].map((_, head) => [head, element("canvas"), `${head || "mean"}`]));
  for (const side of SIDES) {
    const tokens = tokensOf(side);
    const isLong = tokens.length > MOST_LABELS;
    const buttons = tokens.map((_, index) => {
      const pick = () => choose(side, index);
      const properties = { tabIndex: index ? -1 : 0, onpointermove: pick, onclick: pick, onfocus: pick };
      return element("button", properties, tokenNode(side, index), element("small"));
    });
    const labels = isLong ? [] : tokens.map((_, index) => element("div", {}, tokenNode(side, index)));
    byId(side).replaceChildren(...buttons);
    byId(side).dir = shown.map[side].direction;
    byId(side).classList.toggle("long", isLong);
    byId(`${side}-title`).textContent = words[side];
    byId(`${side}-labels`).replaceChildren(...labels);
    byId("matrix").style.setProperty(`--${side}`, tokens.length);
  }
  chosen = { side: "queries", index: 0 };
}

// Shows a query's row of weights on the keys, or a key's column on the queries.
function choose(side, index) {
  chosen = { side, index };
  const isQuery = side === "queries";
  const other = isQuery ? "keys" : "queries";
  const weights = tokensOf(other).map((_, i) => (isQuery ? weightAt(index, i) : weightAt(i, index)));
  for (const each of SIDES) {
    [...byId(each).children].forEach((button, i) => {
      const isChosen = each === side && i === index;
      button.classList.toggle("chosen", isChosen);
      byId(`${each}-labels`).children[i]?.classList.toggle("chosen", isChosen);
      button.style.setProperty("--shade", each === side ? 0 : shade(weights[i]));
      button.lastChild.textContent = each === side ? "" : percent(weights[i]);
    });
  }
  const ranked = [...weights.keys()].filter((i) => weights[i]).sort((a, b) => weights[b] - weights[a]);
  const items = ranked.slice(0, RANKED).map((i) => {
    const bar = element("span", { className: "bar" });
    bar.style.setProperty("--weight", weights[i]);
    return element("li", {}, tokenNode(other, i), bar, element("span", {}, percent(weights[i])));
  });
  const verb = isQuery ? " attends most to" : " gets the most attention from";
  byId("ranking-title").replaceChildren(tokenNode(side, index), verb);
  byId("ranking").replaceChildren(...items);
  const [before, after] = [index, tokensOf(side).length - 1 - index].map(
    (count) => `${(100 * count) / tokensOf(side).length}%`,
  );
  byId("marker").style.inset = isQuery ? `${before} 0 ${after} 0` : `0 ${after} 0 ${before}`;
}

async function update() {
  const { kind } = wanted;
  const map = data.maps[kind];
  const layer = (wanted.layer = Math.min(wanted.layer, map.layers.length - 1));
  if (wanted.head >= map.layers[layer].length) wanted.head = 0;
  if (kind !== shown.kind || layer !== shown.layer) {
    document.body.ariaBusy = "true";
    const heads = await Promise.all(map.layers[layer].map(unpack));
    if (kind !== wanted.kind || layer !== wanted.layer) return; // a later choice has overtaken it
    const isNewKind = kind !== shown.kind;
    shown = { kind, layer, map, heads };
    if (isNewKind) layOutKind();
  }
  shown.weights = shown.heads[wanted.head];
  paintAll();
  choose(chosen.side, chosen.index);
  document.body.ariaBusy = "false";
}

// Each text is one tab stop, and the arrow keys move within it.
for (const side of SIDES) {
  const list = byId(side);
  list.addEventListener("focusin", ({ target }) => {
    if (target === list) return;
    for (const button of list.children) button.tabIndex = button === target ? 0 : -1;
  });
  list.addEventListener("keydown", (event) => {
    const index = [...list.children].indexOf(event.target);
    const right = list.dir === "rtl" ? -1 : 1;
    const moves = {
      ArrowRight: index + right,
      ArrowLeft: index - right,
      ArrowDown: index + 1,
      ArrowUp: index - 1,
      Home: 0,
      End: list.children.length - 1,
    };
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    list.children[moves[event.key]]?.focus();
  });
}

byId("map").addEventListener("pointermove", ({ target, clientX, clientY }) => {
  if (!shown.weights) return;
  const box = target.getBoundingClientRect();
  const at = (side, share) => {
    const count = tokensOf(side).length;
    return Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  };
  const query = at("queries", (clientY - box.top) / box.height);
  const key = at("keys", (clientX - box.left) / box.width);
  choose("queries", query);
  const weight = `: ${percent(weightAt(query, key))}`;
  byId("cell").replaceChildren(tokenNode("queries", query), " → ", tokenNode("keys", key), weight);
});
byId("map").addEventListener("pointerleave", () => byId("cell").replaceChildren());
addEventListener("resize", paintAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paintAll);

offer("kind", Object.keys(data.maps).map((kind) => [kind, kind]));
update();
