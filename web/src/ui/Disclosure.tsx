// A summary that opens to show more.

import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import { Icon } from "./Icon";

interface DisclosureProps {
  class: string;
  summary: ComponentChildren;
  startsOpen?: boolean;
  /** Renders the content. It is called only while that is shown, since content can be large. */
  children: () => ComponentChildren;
}

export function Disclosure({
  class: className,
  summary,
  startsOpen = false,
  children,
}: DisclosureProps): VNode {
  const [isOpen, setOpen] = useState(startsOpen);
  return (
    <details
      open={isOpen}
      class={`folded ${className}`}
      onToggle={(event) => setOpen(event.currentTarget.open)}
    >
      <summary>
        {summary}
        <Icon name="next" />
      </summary>
      {isOpen && <div class="folded-inside">{children()}</div>}
    </details>
  );
}
