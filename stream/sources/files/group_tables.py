"""Splits a file by `groups`, and reads each group's lines as if they were a file of their own."""

from stream.config import Config
from stream.config.group_completion import combine_group_configs, name_group_in_errors
from stream.errors import UserError
from stream.sources.files.label_columns import match_lines_to_groups, read_line_labels
from stream.sources.files.raw_table import RawTable
from stream.sources.files.table_builder import build_summary, build_table, identify_lines
from stream.sources.table import GroupTables
from stream.sources.text_formatting import format_names

#: The reason in `summary["dropped"]`.
_NO_GROUP_REASON = "no matching group"


def build_group_tables(raw_table: RawTable, config: Config, label: str | None) -> GroupTables:
    """Return the table of each group that has lines. Modifies `raw_table`."""
    if not config.groups:
        table = build_table(raw_table, config, label)
        return GroupTables({config.group_name: table}, config, table.summary)
    group_configs = config.resolve_groups()
    keys = identify_lines(raw_table, combine_group_configs(config), label)
    lines = read_line_labels(raw_table, keys.label_columns, keys.device, keys.time)
    group = match_lines_to_groups(raw_table, lines, keys.device_names, config)
    is_unmatched = group.is_null().to_numpy()
    if is_unmatched.any():
        devices = format_names(keys.device_names[i] for i in sorted(set(keys.device[is_unmatched])))
        if is_unmatched.all():
            raise UserError(f"no line matches a group. The devices are {devices}. Check `match`.")
        raw_table.drop_lines(is_unmatched, _NO_GROUP_REASON)
        raw_table.notes.append(f"These devices match no group: {devices}.")
    tables, group = {}, group.drop_nulls()
    for name, group_config in group_configs.items():
        if not (is_member := (group == name).to_numpy()).any():
            raw_table.notes.append(f"No line matches group {name}.")
            continue
        with name_group_in_errors(name):
            group_lines = raw_table.select_lines(is_member)
            tables[name] = build_table(group_lines, group_config, label, keys.layout)
    summary = build_summary(raw_table, sum(map(len, tables.values())), keys)
    for table in tables.values():
        raw_table.dropped_line_counts.update(table.summary["dropped"])
    summary["used"] = sum(table.summary["used"] for table in tables.values())
    return GroupTables(tables, config, summary | {"dropped": dict(raw_table.dropped_line_counts)})
