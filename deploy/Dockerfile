# The image of rayjob.yaml. In the checkout: docker build --file deploy/Dockerfile --tag YOUR_IMAGE .
FROM rayproject/ray:2.61.0-py311-gpu
WORKDIR /home/ray/checkout
COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE ./
COPY --chown=ray raytrainer raytrainer
COPY --chown=ray experiments experiments
RUN pip install --no-cache-dir --constraint constraints.txt .
