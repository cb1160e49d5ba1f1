# Copy to .gitlab-ci.yml. It expects suite.toml, and a requirements.txt that includes torchtitan-lite.
default:
  image: python:3.11
  before_script:
    - pip install -r requirements.txt

shard:
  parallel: 3
  script:
    - titan-test run "shards/$CI_NODE_INDEX" --suite suite.toml --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL"
  artifacts:
    when: always
    paths: [shards]

merge:
  needs: [shard]
  when: always
  script:
    - titan-test report shards/* --into outputs
  artifacts:
    when: always
    paths: [outputs]
    reports:
      junit: outputs/junit.xml
