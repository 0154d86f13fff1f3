// The label on whatever belongs to one of the user's end users.

import type { VNode } from "preact";

export function EndUser({ id }: { id?: string | null }): VNode | null {
  if (!id) return null;
  return (
    <small class="tag tag-end-user">
      <span class="clip">End user: {id}</span>
    </small>
  );
}
