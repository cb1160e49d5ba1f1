# Copy to .gitlab-ci.yml. It expects suite.toml, and a requirements.txt that includes torchtitan-lite.
default:
  image: python:3.11
  before_script:
    - pip install -r requirements.txt

# Did the merge request alter training? The label changes-training says that it is meant to.
against:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables: { GIT_DEPTH: "0" }
  cache: { key: old-side-$CI_MERGE_REQUEST_IID, paths: [against/_references], when: always }
  script:
    - case ",$CI_MERGE_REQUEST_LABELS," in *,changes-training,*) accept='*' ;; *) accept= ;; esac
    - titan-test run against --suite suite.toml --against "$CI_MERGE_REQUEST_DIFF_BASE_SHA" --accept "$accept"
  artifacts:
    when: always
    expose_as: Training against the target branch
    paths: [against/]
    reports:
      junit: against/junit.xml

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
