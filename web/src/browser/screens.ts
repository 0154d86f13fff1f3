// Loaded when one of them is first wanted.

export { Browsers } from "./Browsers";
export { Live } from "./LiveBrowser";
export { Vault } from "./Vault";
export { VaultLink } from "./VaultLink";
