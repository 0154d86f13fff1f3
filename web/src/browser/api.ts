// The routes for browsers and the vault.

export const LEASES_PATH = "/api/v1/browser/leases";
export const PROFILES_PATH = "/api/v1/browser/profiles";
export const GRANTS_PATH = "/api/v1/browser/grants";
export const VAULT_PATH = "/api/v1/vault";
