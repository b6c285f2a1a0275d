"""Keeps a member that restarts on the hub commit that its cluster serves, even if the branch has moved since."""

import logging
from collections import Counter
from collections.abc import Sequence

from pdcluster.hub import ModelFiles, find_model, is_in_history
from pdcluster.registry.records import Member
from pdcluster.settings import DEFAULT_MODEL, ModelSettings

log = logging.getLogger(__name__)


def find_running_model(settings: ModelSettings, members: Sequence[Member]) -> ModelFiles:
    """Returns the model's files without its weights, from the commit of the nodes that were started the same way."""
    model = settings.model or DEFAULT_MODEL
    newest = find_model(model, settings.revision, weights=False)
    started_with = (model, settings.revision or "", settings.served_model_name or model)
    commits = Counter(
        member.revision
        for member in members
        if (member.model, member.requested_revision, member.served_model_name) == started_with
    )
    if not newest.revision or not commits:
        return newest
    [(commit, _)] = commits.most_common(1)
    # The registry alone must not choose the weights: a repository also holds strangers' pull requests.
    if commit == newest.revision or not is_in_history(model, settings.revision, commit):
        return newest
    log.warning(
        "%s has moved on to commit %s; staying at %s, which the running nodes serve. --revision chooses another",
        model,
        newest.revision,
        commit,
    )
    return find_model(model, commit, weights=False)
