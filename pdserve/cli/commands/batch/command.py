"""The flags of `pdctl run-batch`, and its exit status."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from pdserve.cli.client.address import CaFile
from pdserve.cli.client.openai_api import ApiKey, OpenAiApi, Url
from pdserve.common.errors import UserError


def run_batch(
    input_file: Annotated[Path, Option("--input-file", "-i", help="Requests, in OpenAI's batch JSONL.")],
    output_file: Annotated[Path, Option("--output-file", "-o", help="Answers. A rerun continues this file.")],
    max_concurrency: Annotated[int, Option(min=1, max=1000, help="The most requests under way at once.")] = 256,
    url: Url = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Answer a file of requests. Each answer is saved as it comes, and a rerun sends only the rest."""
    import asyncio

    from pdserve.cli.commands.batch.files import Results, read_requests
    from pdserve.cli.commands.batch.sender import send_all

    api = OpenAiApi(url, api_key, ca_file)
    requests = read_requests(input_file)
    with contextlib.closing(Results(output_file, requests)) as results:
        try:
            asyncio.run(send_all(api, requests, results, max_concurrency=max_concurrency))
        finally:
            print(f"{len(results.answered)} of {len(requests)} requests are answered in {output_file}", file=sys.stderr)
            if results.num_done < len(requests):
                print("The same command continues with the rest.", file=sys.stderr)
    if results.failures:
        raise UserError(
            f"{len(results.failures)} failed, and a rerun tries them again. The first: {results.failures[0]}"
        )
