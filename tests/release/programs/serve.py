"""Serves like `raytrainer serve`, with the same flags. Copy it to keep a deployment in a file.

    python experiments/serve.py runs/my-run --port 8000
    ray job submit -- python experiments/serve.py runs/my-run --replicas 2

To serve only while your own code runs, use the function behind the command instead:

    with raytrainer.serve("runs/my-run", quantize="int8") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
"""

import sys

import raytrainer

FLAGS: list[str] = []
"""This deployment's own settings, such as ["--max-replicas", "4"]. The command line overrides them."""

if __name__ == "__main__":
    sys.exit(raytrainer.main(["serve", *FLAGS, *sys.argv[1:]]))
