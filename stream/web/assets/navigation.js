// The selected device and the search text are stored in the URL fragment, so that reloading, sharing
// and the Back button restore them. A fragment also works in a report that is opened as a file.

const getUrlParameter = (name) => new URLSearchParams(location.hash.slice(1)).get(name);

function formatFragment(parameters) {
  return `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
}

// Calls `renderPage` now and after every navigation. Returns the function to call after
// `history.replaceState`, which fires no event.
function startNavigation(renderPage) {
  async function renderAndScroll() {
    const name = getUrlParameter("device");
    getElement("show-fleet").hidden = name === null;
    await renderPage();
    if (name !== null) scrollToDevice();
  }

  function selectDevice(name) {
    if (name !== getUrlParameter("device")) history.pushState(null, "", formatFragment({ search: getUrlParameter("search"), device: name }));
    if (name === null) scrollTo(0, 0);
    renderAndScroll();
  }

  addEventListener("popstate", renderAndScroll);
  getElement("show-fleet").onclick = () => selectDevice(null);
  getElement("ranking").onclick = ({ target }) => target.matches("button") && selectDevice(target.value);
  renderAndScroll();
  return renderAndScroll;
}

// In the single-column layout the device is below the list, outside the viewport.
function scrollToDevice() {
  const article = document.querySelector("article");
  if (article.offsetTop > document.querySelector("aside").offsetTop) article.scrollIntoView();
}
