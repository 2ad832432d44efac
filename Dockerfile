# For CPUs. This file has not been built.
FROM python:3.11-slim
RUN pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY . /source
RUN pip install --no-cache-dir /source && useradd --create-home heddle
USER heddle
WORKDIR /home/heddle
RUN mkdir .cache
EXPOSE 8000
ENTRYPOINT ["heddle", "serve", "--host", "0.0.0.0"]
