// The routes for forges and their repositories.

import type { NewCheckout } from "../api/types";

export const FORGES_PATH = "/api/v1/forges";

export function forgePath(forge: string): string {
  return `${FORGES_PATH}/${encodeURIComponent(forge)}`;
}

export function repositoryPath({ forge, name }: NewCheckout): string {
  const encodedName = name.split("/").map(encodeURIComponent).join("/");
  return `${forgePath(forge)}/repositories/${encodedName}`;
}
