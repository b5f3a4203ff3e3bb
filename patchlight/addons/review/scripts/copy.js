// A shared copy is one document, because some browsers give each file on a disk its own storage.
// With ?slide=N it loads that slide's markup from a script, which is all that a local page may read.
import { byId, element } from "../../../heatmaps/scripts/dom.js";

const number = new URLSearchParams(location.search).get("slide");
if (/^\d+$/.test(number)) {
  window.showSlide = (markup, cells) => {
    window.copiedCells = { ...cells, folder: `slides/${number}/` };
    byId("page").innerHTML = markup;
    document.title = document.querySelector("h1").textContent;
    import("./reviewed_page.js");
  };
  const onerror = () => {
    byId("missing").hidden = false;
  };
  byId("list").remove();
  document.head.append(element("script", { src: `slides/${number}/page.js`, onerror }));
} else {
  import("./cases.js");
}
