// The screens of browsers and the vault, as one bundle that is loaded when it is first needed.

export { Browsers } from "./Browsers";
export { LiveBrowser } from "./LiveBrowser";
export { Vault } from "./Vault";
export { VaultLink } from "./VaultLink";
