"""The texts that we put into a tool's output, for a model to read."""

from __future__ import annotations

from typing import NamedTuple

from pyobserver.events.kinds import StrEnum


class Language(StrEnum):
    """The language of the texts that a model reads. Verdicts, reasons and logs are in English."""

    EN = "en"
    ZH = "zh"


class Texts(NamedTuple):
    denied: str
    rejected: str
    rejected_because: str
    nobody_to_ask: str
    policy_failed: str
    not_audited: str
    stopped_before: str
    stopped_during: str
    not_an_object: str
    over_budget: str
    truncated: str


TEXTS = {
    Language.EN: Texts(
        denied="The call to {tool} was denied and did not run: {reason}",
        rejected="The call to {tool} was rejected by the user and did not run.",
        rejected_because="The call to {tool} was rejected and did not run: {reason}",
        nobody_to_ask="The call to {tool} was rejected and did not run: it needs confirmation, "
        "and none could be obtained.",
        policy_failed="The call to {tool} did not run: the policy that checks it failed.",
        not_audited="The call to {tool} did not run: its audit record could not be written.",
        stopped_before="The call to {tool} was cancelled before it ran.",
        stopped_during="The call to {tool} was cancelled while it ran. It may have had effects.",
        not_an_object="The call to {tool} did not run: its arguments must be a JSON object.",
        over_budget="{tool} ran, but its output of {size} characters exceeds the budget of "
        "{budget} and was withheld. Ask for a smaller part.",
        truncated="\n[truncated; continue with offset={offset}]",
    ),
    Language.ZH: Texts(
        denied="对 {tool} 的调用被禁止，未执行：{reason}",
        rejected="用户拒绝了对 {tool} 的调用，未执行。",
        rejected_because="对 {tool} 的调用被拒绝，未执行：{reason}",
        nobody_to_ask="对 {tool} 的调用需要确认，但无法获得确认，未执行。",
        policy_failed="对 {tool} 的调用未执行：权限策略检查出错。",
        not_audited="对 {tool} 的调用未执行：无法写入审计记录。",
        stopped_before="对 {tool} 的调用在执行前已取消。",
        stopped_during="对 {tool} 的调用在执行过程中被取消，可能已产生影响。",
        not_an_object="对 {tool} 的调用未执行：参数必须是 JSON 对象。",
        over_budget="{tool} 已执行，但输出共 {size} 个字符，超过上限 {budget}，未予返回。"
        "请缩小请求范围。",
        truncated="\n[内容已截断；请使用 offset={offset} 继续]",
    ),
}
