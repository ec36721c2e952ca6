// Holds the token for this tab, and keeps it out of the address so that a link can be sent.

const NAME = `token ${location.pathname}`;
const url = new URL(location);

export const token = {
  isRefused: false,
  get: () => sessionStorage.getItem(NAME) ?? "",
  set(value) {
    sessionStorage.setItem(NAME, value);
    // A server takes no other token, and a header could not carry one.
    token.isRefused = !/^[!-~]*$/.test(value);
  },
};

token.set(url.searchParams.get("token") ?? token.get());
url.searchParams.delete("token");
history.replaceState(null, "", url);
