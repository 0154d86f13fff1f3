// Links to desktops, from a chat and from the settings.

import type { VNode } from "preact";
import { getJson } from "../api/http";
import { hasService, sandboxesWithService } from "../api/sandboxes";
import type { Chat, Sandbox } from "../api/types";
import { EndUser } from "../ui/EndUser";
import { useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";

/** Links to the desktop of a chat's sandbox, if that has one. */
export function DesktopLink({ chat }: { chat: Chat }): VNode | null {
  const hasSandbox = Boolean(chat.sandbox_state);
  const { value: sandbox } = useLoad(
    async () => (hasSandbox ? getJson<Sandbox>(`/sandboxes/${chat.sandbox}`) : undefined),
    [chat.sandbox, hasSandbox],
  );
  if (!sandbox || !hasService(sandbox, "desktop")) return null;
  return (
    <nav class="tasks" aria-label="Desktop">
      <a href={`#/desktop/${chat.sandbox}`} class="tag tag-held">
        <Icon name="box" />
        Desktop
      </a>
    </nav>
  );
}

export function DesktopList(): VNode | null {
  const { value: sandboxes } = useLoad(() => sandboxesWithService("desktop"), []);
  if (!sandboxes?.length) return null;
  return (
    <>
      <h2>Desktops</h2>
      <div class="group">
        {sandboxes.map(({ sandboxID, dormouse: { name, agent, state, endUser } }) => (
          <a key={sandboxID} class="line tall" href={`#/desktop/${sandboxID}`}>
            <span class="two-lines">
              <span>{name ?? agent ?? sandboxID}</span>
              <small>{state}</small>
            </span>
            <EndUser id={endUser} />
            <Icon name="next" />
          </a>
        ))}
      </div>
    </>
  );
}
