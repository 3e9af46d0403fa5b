# Deploy from this folder, to a worker that has tokenmill installed and sees the same paths:
#     prefect work-pool create tokenmill --type process
#     prefect deploy --name sample
#     prefect worker start --pool tokenmill
# Each deployment's build step checks a job file and makes its paths absolute. Deploy again after you edit one.
name: tokenmill

# The flows come with the installed package, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  job: &job
    entrypoint: tokenmill.flows.pipeline.run
    parameters:
      job: "{{ file.job }}"
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: tokenmill

deployments:
  - <<: *job
    name: sample
    build:
      - tokenmill.flows.job_files.job_step: { id: file, path: sample.yaml }

  - <<: *job
    name: biomedical
    build:
      - tokenmill.flows.job_files.job_step: { id: file, path: biomedical.yaml }

  - <<: *job
    name: punjabi
    build:
      - tokenmill.flows.job_files.job_step: { id: file, path: punjabi.yaml }

  - <<: *job
    name: mix
    build:
      - tokenmill.flows.job_files.job_step: { id: file, path: mix.yaml }

  - <<: *job
    name: fineweb
    build:
      - tokenmill.flows.job_files.job_step: { id: file, path: fineweb.yaml }

  - <<: *job
    name: nightly
    build:
      - tokenmill.flows.job_files.job_step: { id: file, path: nightly.yaml }
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
