// The rows that lists are made of.

import type { ComponentChildren, VNode } from "preact";
import { Icon, type IconName } from "./Icon";

interface TwoLinesProps {
  title: ComponentChildren;
  detail: ComponentChildren;
}

/** A title above a detail, each clipped to one line. */
export function TwoLines({ title, detail }: TwoLinesProps): VNode {
  return (
    <span class="two-lines">
      <span class="clip">{title}</span>
      <small class="clip">{detail}</small>
    </span>
  );
}

interface ItemRowProps extends TwoLinesProps {
  icon?: IconName;
  onClick: () => void;
}

/** A row that opens the item that it names. */
export function ItemRow({ title, detail, icon = "next", onClick }: ItemRowProps): VNode {
  return (
    <button type="button" class="line tall" onClick={onClick}>
      <TwoLines title={title} detail={detail} />
      <Icon name={icon} />
    </button>
  );
}

interface ActionRowProps {
  icon?: IconName;
  onClick: () => void;
  children: ComponentChildren;
}

/** A row that acts on its list, as by adding an item or showing more. */
export function ActionRow({ icon, onClick, children }: ActionRowProps): VNode {
  return (
    <button type="button" class="line action" onClick={onClick}>
      {icon && <Icon name={icon} />}
      {children}
    </button>
  );
}
