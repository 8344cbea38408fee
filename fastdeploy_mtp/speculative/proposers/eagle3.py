"""Drafts with an EAGLE-3 head, whose passes and cache are those of an MTP head."""

from fastdeploy_mtp.models.eagle3 import Eagle3Head
from fastdeploy_mtp.speculative.proposer import Proposer, ProposerContext
from fastdeploy_mtp.speculative.proposers.mtp import MtpProposer


def create(context: ProposerContext) -> Proposer | None:
    return MtpProposer(context, context.head) if isinstance(context.head, Eagle3Head) else None
