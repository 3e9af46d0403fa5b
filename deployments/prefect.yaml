# The example jobs, for a Prefect worker that has tokenmill installed. docs/running.md has the commands.
# A run reads its job file on the worker's machine, from the folder that TOKENMILL_JOBS names there.
name: tokenmill

# The flows come with the installed package, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  job: &job
    entrypoint: tokenmill.flows.pipeline.run_file
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: tokenmill

deployments:
  - <<: *job
    name: sample
    parameters:
      path: ${TOKENMILL_JOBS}/sample.yaml

  - <<: *job
    name: biomedical
    parameters:
      path: ${TOKENMILL_JOBS}/biomedical.yaml

  - <<: *job
    name: punjabi
    parameters:
      path: ${TOKENMILL_JOBS}/punjabi.yaml

  - <<: *job
    name: mix
    parameters:
      path: ${TOKENMILL_JOBS}/mix.yaml

  - <<: *job
    name: fineweb
    parameters:
      path: ${TOKENMILL_JOBS}/fineweb.yaml

  - <<: *job
    name: nightly
    parameters:
      path: ${TOKENMILL_JOBS}/nightly.yaml
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
