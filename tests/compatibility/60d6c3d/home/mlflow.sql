BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('f4a9b2c7d1e6');
CREATE TABLE "assessments" (
	assessment_id VARCHAR(50) NOT NULL, 
	trace_id VARCHAR(50) NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	assessment_type VARCHAR(20) NOT NULL, 
	value TEXT NOT NULL, 
	error TEXT, 
	created_timestamp BIGINT NOT NULL, 
	last_updated_timestamp BIGINT NOT NULL, 
	source_type VARCHAR(50) NOT NULL, 
	source_id VARCHAR(250), 
	run_id VARCHAR(32), 
	span_id VARCHAR(50), 
	rationale TEXT, 
	overrides VARCHAR(50), 
	valid BOOLEAN NOT NULL, 
	assessment_metadata TEXT, 
	experiment_id INTEGER, 
	trace_timestamp_ms BIGINT, 
	aggregate_value FLOAT, 
	is_numeric_value BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT assessments_pk PRIMARY KEY (assessment_id), 
	CONSTRAINT fk_assessments_trace_id FOREIGN KEY(trace_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE budget_policies (
	budget_policy_id VARCHAR(36) NOT NULL, 
	budget_unit VARCHAR(32) NOT NULL, 
	budget_amount FLOAT NOT NULL, 
	duration_unit VARCHAR(32) NOT NULL, 
	duration_value INTEGER NOT NULL, 
	target_scope VARCHAR(32) NOT NULL, 
	budget_action VARCHAR(32) NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, target_value VARCHAR(255), 
	CONSTRAINT budget_policies_pk PRIMARY KEY (budget_policy_id)
);
CREATE TABLE "datasets" (
	dataset_uuid VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(500) NOT NULL, 
	digest VARCHAR(36) NOT NULL, 
	dataset_source_type VARCHAR(36) NOT NULL, 
	dataset_source TEXT NOT NULL, 
	dataset_schema TEXT, 
	dataset_profile TEXT, 
	CONSTRAINT dataset_pk PRIMARY KEY (experiment_id, name, digest), 
	CONSTRAINT fk_datasets_experiment_id_experiments FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE endpoint_bindings (
	endpoint_id VARCHAR(36) NOT NULL, 
	resource_type VARCHAR(50) NOT NULL, 
	resource_id VARCHAR(255) NOT NULL, 
	created_at BIGINT NOT NULL, 
	created_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), display_name VARCHAR(255), 
	CONSTRAINT endpoint_bindings_pk PRIMARY KEY (endpoint_id, resource_type, resource_id), 
	CONSTRAINT fk_endpoint_bindings_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE
);
CREATE TABLE endpoint_model_mappings (
	mapping_id VARCHAR(36) NOT NULL, 
	endpoint_id VARCHAR(36) NOT NULL, 
	model_definition_id VARCHAR(36) NOT NULL, 
	weight FLOAT NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, linkage_type VARCHAR(64) DEFAULT 'PRIMARY' NOT NULL, fallback_order INTEGER, 
	CONSTRAINT endpoint_model_mappings_pk PRIMARY KEY (mapping_id), 
	CONSTRAINT fk_endpoint_model_mappings_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE, 
	CONSTRAINT fk_endpoint_model_mappings_model_definition_id FOREIGN KEY(model_definition_id) REFERENCES model_definitions (model_definition_id)
);
CREATE TABLE endpoint_tags (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	endpoint_id VARCHAR(36) NOT NULL, 
	CONSTRAINT endpoint_tag_pk PRIMARY KEY ("key", endpoint_id), 
	CONSTRAINT fk_endpoint_tags_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE
);
CREATE TABLE "endpoints" (
	endpoint_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255), 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	routing_strategy VARCHAR(64), 
	fallback_config_json TEXT, 
	experiment_id INTEGER, 
	usage_tracking BOOLEAN DEFAULT '0' NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT endpoints_pk PRIMARY KEY (endpoint_id), 
	CONSTRAINT fk_endpoints_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE SET NULL, 
	CONSTRAINT uq_endpoints_workspace_name UNIQUE (workspace, name)
);
CREATE TABLE entity_associations (
	association_id VARCHAR(36) NOT NULL, 
	source_type VARCHAR(36) NOT NULL, 
	source_id VARCHAR(36) NOT NULL, 
	destination_type VARCHAR(36) NOT NULL, 
	destination_id VARCHAR(36) NOT NULL, 
	created_time BIGINT, 
	CONSTRAINT entity_associations_pk PRIMARY KEY (source_type, source_id, destination_type, destination_id)
);
CREATE TABLE "evaluation_dataset_records" (
	dataset_record_id VARCHAR(36) NOT NULL, 
	dataset_id VARCHAR(36) NOT NULL, 
	inputs JSON NOT NULL, 
	expectations JSON, 
	tags JSON, 
	source JSON, 
	source_id VARCHAR(36), 
	source_type VARCHAR(255), 
	created_time BIGINT, 
	last_update_time BIGINT, 
	created_by VARCHAR(255), 
	last_updated_by VARCHAR(255), 
	input_hash VARCHAR(64) NOT NULL, outputs JSON, 
	CONSTRAINT evaluation_dataset_records_pk PRIMARY KEY (dataset_record_id), 
	CONSTRAINT fk_evaluation_dataset_records_dataset_id FOREIGN KEY(dataset_id) REFERENCES evaluation_datasets (dataset_id) ON DELETE CASCADE, 
	CONSTRAINT unique_dataset_input UNIQUE (dataset_id, input_hash)
);
CREATE TABLE evaluation_dataset_tags (
	dataset_id VARCHAR(36) NOT NULL, 
	"key" VARCHAR(255) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT evaluation_dataset_tags_pk PRIMARY KEY (dataset_id, "key"), 
	CONSTRAINT fk_evaluation_dataset_tags_dataset_id FOREIGN KEY(dataset_id) REFERENCES evaluation_datasets (dataset_id) ON DELETE CASCADE
);
CREATE TABLE "evaluation_datasets" (
	dataset_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	schema TEXT, 
	profile TEXT, 
	digest VARCHAR(64), 
	created_time BIGINT, 
	last_update_time BIGINT, 
	created_by VARCHAR(255), 
	last_updated_by VARCHAR(255), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT evaluation_datasets_pk PRIMARY KEY (dataset_id)
);
CREATE TABLE "experiment_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	experiment_id INTEGER NOT NULL, 
	CONSTRAINT experiment_tag_pk PRIMARY KEY ("key", experiment_id), 
	FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id)
);
INSERT INTO "experiment_tags" VALUES('mlflow.experimentKind','custom_model_development',1);
CREATE TABLE "experiments" (
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	artifact_location VARCHAR(256), 
	lifecycle_stage VARCHAR(32), 
	creation_time BIGINT, 
	last_update_time BIGINT, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT experiment_pk PRIMARY KEY (experiment_id), 
	CONSTRAINT experiments_lifecycle_stage CHECK (lifecycle_stage IN ('active', 'deleted')), 
	CONSTRAINT uq_experiments_workspace_name UNIQUE (workspace, name)
);
INSERT INTO "experiments" VALUES(0,'Default','file:///released/home/artifacts/0','active',1798540318813,1798540318813,'default');
INSERT INTO "experiments" VALUES(1,'quantmill','file:///released/home/artifacts','active',1798540319029,1798540319029,'default');
CREATE TABLE guardrail_configs (
	endpoint_id VARCHAR(36) NOT NULL, 
	guardrail_id VARCHAR(36) NOT NULL, 
	execution_order INTEGER, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT guardrail_configs_pk PRIMARY KEY (endpoint_id, guardrail_id), 
	CONSTRAINT fk_guardrail_configs_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE, 
	CONSTRAINT fk_guardrail_configs_guardrail_id FOREIGN KEY(guardrail_id) REFERENCES guardrails (guardrail_id) ON DELETE CASCADE
);
CREATE TABLE guardrails (
	guardrail_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	scorer_version INTEGER NOT NULL, 
	stage VARCHAR(32) NOT NULL, 
	action VARCHAR(32) NOT NULL, 
	action_endpoint_id VARCHAR(36), 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT guardrails_pk PRIMARY KEY (guardrail_id), 
	CONSTRAINT fk_guardrails_scorer_version FOREIGN KEY(scorer_id, scorer_version) REFERENCES scorer_versions (scorer_id, scorer_version), 
	CONSTRAINT fk_guardrails_action_endpoint_id FOREIGN KEY(action_endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE SET NULL
);
CREATE TABLE input_tags (
	input_uuid VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	value VARCHAR(500) NOT NULL, 
	CONSTRAINT input_tags_pk PRIMARY KEY (input_uuid, name)
);
CREATE TABLE inputs (
	input_uuid VARCHAR(36) NOT NULL, 
	source_type VARCHAR(36) NOT NULL, 
	source_id VARCHAR(36) NOT NULL, 
	destination_type VARCHAR(36) NOT NULL, 
	destination_id VARCHAR(36) NOT NULL, step BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT inputs_pk PRIMARY KEY (source_type, source_id, destination_type, destination_id)
);
INSERT INTO "inputs" VALUES('de22f75fd41b46be9c2fc90fe6db5bfe','RUN_OUTPUT','1fa086a1cef8465988a199b5a2a82836','MODEL_OUTPUT','m-68f43c0b74a04d60b480badbb79fdb8a',0);
INSERT INTO "inputs" VALUES('c55635d024ca444ebe36a1447bdad95e','RUN_OUTPUT','cbd3d29ae364402a8704a90012caf398','MODEL_OUTPUT','m-7d0792d0b343463fb591b36fe23856e2',0);
INSERT INTO "inputs" VALUES('94730fd9b4e64454ba5c13431e726dd7','RUN_OUTPUT','06a4e193a3804a799fa309744c43dd5b','MODEL_OUTPUT','m-8bf9821b23db484daf76eba9e28c415a',0);
INSERT INTO "inputs" VALUES('af7d0756293c4095ac9080cc0c525f91','RUN_OUTPUT','b4049f33e441486599e8280953188ab3','MODEL_OUTPUT','m-9a3e3521115449e2b123ff95854e3b1d',0);
CREATE TABLE issue_categories (
	issue_id VARCHAR(36) NOT NULL, 
	category_hash VARCHAR(64) NOT NULL, 
	category TEXT NOT NULL, 
	CONSTRAINT issue_categories_pk PRIMARY KEY (issue_id, category_hash), 
	CONSTRAINT fk_issue_categories_issue_id FOREIGN KEY(issue_id) REFERENCES issues (issue_id) ON DELETE CASCADE
);
CREATE TABLE issues (
	issue_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	description TEXT NOT NULL, 
	status VARCHAR(50) NOT NULL, 
	severity VARCHAR(50), 
	root_causes TEXT, 
	source_run_id VARCHAR(32), 
	categories TEXT, 
	created_timestamp BIGINT NOT NULL, 
	last_updated_timestamp BIGINT NOT NULL, 
	created_by VARCHAR(255), last_seen_timestamp BIGINT, last_updated_by VARCHAR(255), metadata TEXT, 
	CONSTRAINT issues_pk PRIMARY KEY (issue_id), 
	CONSTRAINT fk_issues_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT fk_issues_source_run_id FOREIGN KEY(source_run_id) REFERENCES runs (run_uuid) ON DELETE SET NULL
);
CREATE TABLE job_locks (
	lock_key VARCHAR(255) NOT NULL, 
	job_id VARCHAR(36) NOT NULL, 
	acquired_at BIGINT NOT NULL, 
	CONSTRAINT job_locks_pk PRIMARY KEY (lock_key), 
	CONSTRAINT fk_job_locks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE "jobs" (
	id VARCHAR(36) NOT NULL, 
	creation_time BIGINT NOT NULL, 
	job_name VARCHAR(500) NOT NULL, 
	params TEXT NOT NULL, 
	timeout FLOAT, 
	status INTEGER NOT NULL, 
	result TEXT, 
	retry_count INTEGER NOT NULL, 
	last_update_time BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, status_details JSON, creator VARCHAR(255), executor_backend VARCHAR(255), lease_expires_at BIGINT, status_message TEXT, progress JSON, progress_updated_at BIGINT, token_hash VARCHAR(64), scoped_permissions JSON, next_attempt_at BIGINT, 
	CONSTRAINT jobs_pk PRIMARY KEY (id)
);
CREATE TABLE label_schemas (
	schema_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	type VARCHAR(16) NOT NULL, 
	instruction TEXT, 
	enable_comment BOOLEAN DEFAULT '0' NOT NULL, 
	input_type VARCHAR(32) NOT NULL, 
	input_config TEXT NOT NULL, 
	created_by VARCHAR(255), 
	created_time BIGINT NOT NULL, 
	last_update_time BIGINT NOT NULL, 
	is_default BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT label_schemas_pk PRIMARY KEY (schema_id), 
	CONSTRAINT fk_label_schemas_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT uq_label_schemas_exp_name UNIQUE (experiment_id, name)
);
CREATE TABLE "latest_metrics" (
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT NOT NULL, 
	timestamp BIGINT, 
	step BIGINT NOT NULL, 
	is_nan BOOLEAN NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT latest_metric_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid), 
	CHECK (is_nan IN (0, 1))
);
INSERT INTO "latest_metrics" VALUES('sqnr_db',2.48718704198831908058e+01,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('gptq_gain_db',0.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('bias_correction_gain_db',1.53875122066011726928e-02,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('float_size_mb',0.002546,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('size_mb',0.002308,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('size_ratio',1.10311958405545929018e+00,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('opset',13.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('ir_version',7.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('cosine',9.98391636170410934347e-01,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('simulation_sqnr_db',2.42673715070993196714e+01,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('agreement',93.75,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('float_score',100.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('score',93.75,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('compared_tensors',2.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('max_departure_steps',0.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('integer_layers',2.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('integer_share',100.0,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('float_latency_ms',0.0128340000173921,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('latency_ms',1.46724999012803891673e-02,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('speedup',8.74697570539574309478e-01,1798540325146,0,0,'1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "latest_metrics" VALUES('gptq_gain_db',0.0,1798540360442,0,0,'cbd3d29ae364402a8704a90012caf398');
INSERT INTO "latest_metrics" VALUES('bias_correction_gain_db',0.0,1798540360442,0,0,'cbd3d29ae364402a8704a90012caf398');
INSERT INTO "latest_metrics" VALUES('float_size_mb',0.002546,1798540360442,0,0,'cbd3d29ae364402a8704a90012caf398');
INSERT INTO "latest_metrics" VALUES('size_mb',0.00142,1798540360442,0,0,'cbd3d29ae364402a8704a90012caf398');
INSERT INTO "latest_metrics" VALUES('size_ratio',1.79295774647887329322e+00,1798540360442,0,0,'cbd3d29ae364402a8704a90012caf398');
INSERT INTO "latest_metrics" VALUES('opset',21.0,1798540360442,0,0,'cbd3d29ae364402a8704a90012caf398');
INSERT INTO "latest_metrics" VALUES('ir_version',10.0,1798540360442,0,0,'cbd3d29ae364402a8704a90012caf398');
INSERT INTO "latest_metrics" VALUES('smoothing_gain_db',2.32044326194273864416e+00,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('gptq_gain_db',1.95999864472028662021e-01,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('bias_correction_gain_db',0.0,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('reconstruction_gain_db',0.0,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('float_size_mb',0.002546,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('size_mb',0.002425,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('size_ratio',1.0498969072164947569e+00,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('opset',21.0,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('ir_version',10.0,1798540367970,0,0,'06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "latest_metrics" VALUES('best.gptq_gain_db',0.0,1798540371399,0,0,'d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "latest_metrics" VALUES('best.bias_correction_gain_db',0.0,1798540371399,0,0,'d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "latest_metrics" VALUES('best.float_size_mb',0.002546,1798540371399,0,0,'d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "latest_metrics" VALUES('best.size_mb',0.00142,1798540371399,0,0,'d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "latest_metrics" VALUES('best.size_ratio',1.79295774647887329322e+00,1798540371399,0,0,'d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "latest_metrics" VALUES('best.opset',21.0,1798540371399,0,0,'d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "latest_metrics" VALUES('best.ir_version',10.0,1798540371399,0,0,'d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "latest_metrics" VALUES('held_out_sqnr_db',3.75526199769909680976e+01,1798540404427,5,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('train_loss',3.72823415091261267662e-04,1798540404427,5,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('scale_change',2.26637348532676696777e-04,1798540404427,5,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('training_gain_db',1.58510615760498296822e-01,1798540404429,5,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('sqnr_db',3.55295605679752171104e+01,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('smoothing_gain_db',0.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('gptq_gain_db',0.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('bias_correction_gain_db',0.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('changed_layers',0.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('float_size_mb',0.002546,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('size_mb',0.002308,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('size_ratio',1.10311958405545929018e+00,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('opset',13.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('ir_version',7.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('cosine',9.99863955008761129406e-01,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('simulation_sqnr_db',1.42573899731642029565e+02,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('agreement',100.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('float_score',100.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('score',100.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('compared_tensors',2.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('max_departure_steps',0.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('integer_layers',2.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('integer_share',100.0,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('float_latency_ms',1.32150000808906042948e-02,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('latency_ms',1.52380000599805498495e-02,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
INSERT INTO "latest_metrics" VALUES('speedup',8.67239797143528279299e-01,1798540405614,0,0,'b4049f33e441486599e8280953188ab3');
CREATE TABLE logged_model_metrics (
	model_id VARCHAR(36) NOT NULL, 
	metric_name VARCHAR(500) NOT NULL, 
	metric_timestamp_ms BIGINT NOT NULL, 
	metric_step BIGINT NOT NULL, 
	metric_value FLOAT, 
	experiment_id INTEGER NOT NULL, 
	run_id VARCHAR(32) NOT NULL, 
	dataset_uuid VARCHAR(36), 
	dataset_name VARCHAR(500), 
	dataset_digest VARCHAR(36), 
	CONSTRAINT logged_model_metrics_pk PRIMARY KEY (model_id, metric_name, metric_timestamp_ms, metric_step, run_id), 
	CONSTRAINT fk_logged_model_metrics_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_metrics_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE, 
	CONSTRAINT fk_logged_model_metrics_run_id FOREIGN KEY(run_id) REFERENCES runs (run_uuid) ON DELETE CASCADE
);
CREATE TABLE logged_model_params (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	param_key VARCHAR(255) NOT NULL, 
	param_value TEXT NOT NULL, 
	CONSTRAINT logged_model_params_pk PRIMARY KEY (model_id, param_key), 
	CONSTRAINT fk_logged_model_params_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_params_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE
);
CREATE TABLE logged_model_tags (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	tag_key VARCHAR(255) NOT NULL, 
	tag_value TEXT NOT NULL, 
	CONSTRAINT logged_model_tags_pk PRIMARY KEY (model_id, tag_key), 
	CONSTRAINT fk_logged_model_tags_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_tags_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE
);
CREATE TABLE logged_models (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(500) NOT NULL, 
	artifact_location VARCHAR(1000) NOT NULL, 
	creation_timestamp_ms BIGINT NOT NULL, 
	last_updated_timestamp_ms BIGINT NOT NULL, 
	status INTEGER NOT NULL, 
	lifecycle_stage VARCHAR(32), 
	model_type VARCHAR(500), 
	source_run_id VARCHAR(32), 
	status_message VARCHAR(1000), 
	CONSTRAINT logged_models_pk PRIMARY KEY (model_id), 
	CONSTRAINT logged_models_lifecycle_stage_check CHECK (lifecycle_stage IN ('active', 'deleted')), 
	CONSTRAINT fk_logged_models_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
INSERT INTO "logged_models" VALUES('m-68f43c0b74a04d60b480badbb79fdb8a',1,'model','file:///released/home/artifacts/models/m-68f43c0b74a04d60b480badbb79fdb8a/artifacts',1798540325322,1798540328104,2,'active',NULL,'1fa086a1cef8465988a199b5a2a82836',NULL);
INSERT INTO "logged_models" VALUES('m-7d0792d0b343463fb591b36fe23856e2',1,'model','file:///released/home/artifacts/models/m-7d0792d0b343463fb591b36fe23856e2/artifacts',1798540360633,1798540363504,2,'active',NULL,'cbd3d29ae364402a8704a90012caf398',NULL);
INSERT INTO "logged_models" VALUES('m-8bf9821b23db484daf76eba9e28c415a',1,'model','file:///released/home/artifacts/models/m-8bf9821b23db484daf76eba9e28c415a/artifacts',1798540368179,1798540368414,2,'active',NULL,'06a4e193a3804a799fa309744c43dd5b',NULL);
INSERT INTO "logged_models" VALUES('m-9a3e3521115449e2b123ff95854e3b1d',1,'model','file:///released/home/artifacts/models/m-9a3e3521115449e2b123ff95854e3b1d/artifacts',1798540405860,1798540407047,2,'active',NULL,'b4049f33e441486599e8280953188ab3',NULL);
CREATE TABLE mcp_access_endpoints (
	id VARCHAR(36) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	server_name VARCHAR(256) NOT NULL, 
	server_version VARCHAR(128), 
	server_alias VARCHAR(256), 
	url VARCHAR(2048) NOT NULL, 
	transport_type VARCHAR(32) DEFAULT 'streamable-http' NOT NULL, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_access_endpoints_pk PRIMARY KEY (id), 
	CONSTRAINT mcp_access_endpoints_server_fkey FOREIGN KEY(workspace, server_name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_aliases (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	alias VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	CONSTRAINT mcp_server_aliases_pk PRIMARY KEY (workspace, name, alias), 
	CONSTRAINT mcp_server_aliases_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT mcp_server_tags_pk PRIMARY KEY (workspace, name, "key"), 
	CONSTRAINT mcp_server_tags_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_version_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT mcp_server_version_tags_pk PRIMARY KEY (workspace, name, version, "key"), 
	CONSTRAINT mcp_server_version_tags_version_fkey FOREIGN KEY(workspace, name, version) REFERENCES mcp_server_versions (workspace, name, version) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_versions (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	version_major INTEGER NOT NULL, 
	version_minor INTEGER NOT NULL, 
	version_patch INTEGER NOT NULL, 
	version_prerelease_sort_key VARCHAR(512) NOT NULL, 
	server_json JSON NOT NULL, 
	status VARCHAR(20) DEFAULT 'draft' NOT NULL, 
	tools JSON, 
	source VARCHAR(512), 
	connect_options JSON, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_server_versions_pk PRIMARY KEY (workspace, name, version), 
	CONSTRAINT mcp_server_versions_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_servers (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	display_name VARCHAR(256), 
	description TEXT, 
	icons JSON, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_servers_pk PRIMARY KEY (workspace, name)
);
CREATE TABLE "metrics" (
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT NOT NULL, 
	timestamp BIGINT NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	step BIGINT DEFAULT '0' NOT NULL, 
	is_nan BOOLEAN DEFAULT '0' NOT NULL, 
	CONSTRAINT metric_pk PRIMARY KEY ("key", timestamp, step, run_uuid, value, is_nan), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid), 
	CHECK (is_nan IN (0, 1))
);
INSERT INTO "metrics" VALUES('sqnr_db',2.48718704198831908058e+01,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('gptq_gain_db',0.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('bias_correction_gain_db',1.53875122066011726928e-02,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('float_size_mb',0.002546,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('size_mb',0.002308,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('size_ratio',1.10311958405545929018e+00,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('opset',13.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('ir_version',7.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('cosine',9.98391636170410934347e-01,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('simulation_sqnr_db',2.42673715070993196714e+01,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('agreement',93.75,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('float_score',100.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('score',93.75,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('compared_tensors',2.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('max_departure_steps',0.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('integer_layers',2.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('integer_share',100.0,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('float_latency_ms',0.0128340000173921,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('latency_ms',1.46724999012803891673e-02,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('speedup',8.74697570539574309478e-01,1798540325146,'1fa086a1cef8465988a199b5a2a82836',0,0);
INSERT INTO "metrics" VALUES('gptq_gain_db',0.0,1798540360442,'cbd3d29ae364402a8704a90012caf398',0,0);
INSERT INTO "metrics" VALUES('bias_correction_gain_db',0.0,1798540360442,'cbd3d29ae364402a8704a90012caf398',0,0);
INSERT INTO "metrics" VALUES('float_size_mb',0.002546,1798540360442,'cbd3d29ae364402a8704a90012caf398',0,0);
INSERT INTO "metrics" VALUES('size_mb',0.00142,1798540360442,'cbd3d29ae364402a8704a90012caf398',0,0);
INSERT INTO "metrics" VALUES('size_ratio',1.79295774647887329322e+00,1798540360442,'cbd3d29ae364402a8704a90012caf398',0,0);
INSERT INTO "metrics" VALUES('opset',21.0,1798540360442,'cbd3d29ae364402a8704a90012caf398',0,0);
INSERT INTO "metrics" VALUES('ir_version',10.0,1798540360442,'cbd3d29ae364402a8704a90012caf398',0,0);
INSERT INTO "metrics" VALUES('smoothing_gain_db',2.32044326194273864416e+00,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('gptq_gain_db',1.95999864472028662021e-01,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('bias_correction_gain_db',0.0,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('reconstruction_gain_db',0.0,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('float_size_mb',0.002546,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('size_mb',0.002425,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('size_ratio',1.0498969072164947569e+00,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('opset',21.0,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('ir_version',10.0,1798540367970,'06a4e193a3804a799fa309744c43dd5b',0,0);
INSERT INTO "metrics" VALUES('best.gptq_gain_db',0.0,1798540371399,'d94c630da3ec4c7691e95a634fda6d00',0,0);
INSERT INTO "metrics" VALUES('best.bias_correction_gain_db',0.0,1798540371399,'d94c630da3ec4c7691e95a634fda6d00',0,0);
INSERT INTO "metrics" VALUES('best.float_size_mb',0.002546,1798540371399,'d94c630da3ec4c7691e95a634fda6d00',0,0);
INSERT INTO "metrics" VALUES('best.size_mb',0.00142,1798540371399,'d94c630da3ec4c7691e95a634fda6d00',0,0);
INSERT INTO "metrics" VALUES('best.size_ratio',1.79295774647887329322e+00,1798540371399,'d94c630da3ec4c7691e95a634fda6d00',0,0);
INSERT INTO "metrics" VALUES('best.opset',21.0,1798540371399,'d94c630da3ec4c7691e95a634fda6d00',0,0);
INSERT INTO "metrics" VALUES('best.ir_version',10.0,1798540371399,'d94c630da3ec4c7691e95a634fda6d00',0,0);
INSERT INTO "metrics" VALUES('held_out_sqnr_db',3.73941093612304698012e+01,1798540404319,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('train_loss',8.83765926118940114974e-04,1798540404341,'b4049f33e441486599e8280953188ab3',1,0);
INSERT INTO "metrics" VALUES('held_out_sqnr_db',3.73252083568435395473e+01,1798540404341,'b4049f33e441486599e8280953188ab3',1,0);
INSERT INTO "metrics" VALUES('scale_change',9.52463597059249877929e-05,1798540404341,'b4049f33e441486599e8280953188ab3',1,0);
INSERT INTO "metrics" VALUES('train_loss',0.000597808975726366,1798540404364,'b4049f33e441486599e8280953188ab3',2,0);
INSERT INTO "metrics" VALUES('held_out_sqnr_db',3.75263456449503038933e+01,1798540404364,'b4049f33e441486599e8280953188ab3',2,0);
INSERT INTO "metrics" VALUES('scale_change',1.56920403242111206054e-04,1798540404364,'b4049f33e441486599e8280953188ab3',2,0);
INSERT INTO "metrics" VALUES('train_loss',3.80165991373360157012e-04,1798540404381,'b4049f33e441486599e8280953188ab3',3,0);
INSERT INTO "metrics" VALUES('held_out_sqnr_db',3.75181384714196610721e+01,1798540404381,'b4049f33e441486599e8280953188ab3',3,0);
INSERT INTO "metrics" VALUES('scale_change',2.00143083930015563964e-04,1798540404381,'b4049f33e441486599e8280953188ab3',3,0);
INSERT INTO "metrics" VALUES('train_loss',0.000539098575245589,1798540404404,'b4049f33e441486599e8280953188ab3',4,0);
INSERT INTO "metrics" VALUES('held_out_sqnr_db',3.75133276251083316301e+01,1798540404404,'b4049f33e441486599e8280953188ab3',4,0);
INSERT INTO "metrics" VALUES('scale_change',2.20991671085357666015e-04,1798540404404,'b4049f33e441486599e8280953188ab3',4,0);
INSERT INTO "metrics" VALUES('train_loss',3.72823415091261267662e-04,1798540404427,'b4049f33e441486599e8280953188ab3',5,0);
INSERT INTO "metrics" VALUES('held_out_sqnr_db',3.75526199769909680976e+01,1798540404427,'b4049f33e441486599e8280953188ab3',5,0);
INSERT INTO "metrics" VALUES('scale_change',2.26637348532676696777e-04,1798540404427,'b4049f33e441486599e8280953188ab3',5,0);
INSERT INTO "metrics" VALUES('training_gain_db',1.58510615760498296822e-01,1798540404429,'b4049f33e441486599e8280953188ab3',5,0);
INSERT INTO "metrics" VALUES('sqnr_db',3.55295605679752171104e+01,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('smoothing_gain_db',0.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('gptq_gain_db',0.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('bias_correction_gain_db',0.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('changed_layers',0.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('float_size_mb',0.002546,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('size_mb',0.002308,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('size_ratio',1.10311958405545929018e+00,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('opset',13.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('ir_version',7.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('cosine',9.99863955008761129406e-01,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('simulation_sqnr_db',1.42573899731642029565e+02,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('agreement',100.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('float_score',100.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('score',100.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('compared_tensors',2.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('max_departure_steps',0.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('integer_layers',2.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('integer_share',100.0,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('float_latency_ms',1.32150000808906042948e-02,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('latency_ms',1.52380000599805498495e-02,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
INSERT INTO "metrics" VALUES('speedup',8.67239797143528279299e-01,1798540405614,'b4049f33e441486599e8280953188ab3',0,0);
CREATE TABLE "model_definitions" (
	model_definition_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	secret_id VARCHAR(36), 
	provider VARCHAR(64) NOT NULL, 
	model_name VARCHAR(256) NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_definitions_pk PRIMARY KEY (model_definition_id), 
	CONSTRAINT fk_model_definitions_secret_id FOREIGN KEY(secret_id) REFERENCES secrets (secret_id) ON DELETE SET NULL, 
	CONSTRAINT uq_model_definitions_workspace_name UNIQUE (workspace, name)
);
CREATE TABLE "model_version_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	name VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_version_tag_pk PRIMARY KEY (workspace, "key", name, version), 
	CONSTRAINT fk_model_version_tags_model_versions FOREIGN KEY(workspace, name, version) REFERENCES model_versions (workspace, name, version) ON UPDATE CASCADE
);
INSERT INTO "model_version_tags" VALUES('hash.output','8faa7f0bbf56b2bee6ded7deb2d67fa180a7ca04d2d1360d49055f385706c460','tiny',1,'default');
INSERT INTO "model_version_tags" VALUES('hash.contest','ab67f5f6097c1c059933d779345aab1d6483662ee34f7a0abf7ef18baadb2a01','tiny',1,'default');
CREATE TABLE "model_versions" (
	name VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	creation_time BIGINT, 
	last_updated_time BIGINT, 
	description VARCHAR(5000), 
	user_id VARCHAR(256), 
	current_stage VARCHAR(20), 
	source VARCHAR(500), 
	run_id VARCHAR(32), 
	status VARCHAR(20), 
	status_message VARCHAR(500), 
	run_link VARCHAR(500), 
	storage_location VARCHAR(500), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_version_pk PRIMARY KEY (workspace, name, version), 
	CONSTRAINT fk_model_versions_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON UPDATE CASCADE
);
INSERT INTO "model_versions" VALUES('tiny',1,1798540328422,1798540328422,NULL,NULL,'None','file:///released/home/artifacts/models/m-68f43c0b74a04d60b480badbb79fdb8a/artifacts','1fa086a1cef8465988a199b5a2a82836','READY',NULL,NULL,'file:///released/home/artifacts/models/m-68f43c0b74a04d60b480badbb79fdb8a/artifacts','default');
CREATE TABLE online_scoring_configs (
	online_scoring_config_id VARCHAR(36) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	sample_rate FLOAT NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	filter_string TEXT, 
	CONSTRAINT online_scoring_config_pk PRIMARY KEY (online_scoring_config_id), 
	CONSTRAINT fk_online_scoring_configs_scorer_id FOREIGN KEY(scorer_id) REFERENCES scorers (scorer_id) ON DELETE CASCADE, 
	CONSTRAINT fk_online_scoring_configs_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id)
);
CREATE TABLE "params" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000) NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT param_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid)
);
INSERT INTO "params" VALUES('format_version','1','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('model.path','/released/model.onnx','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('model.trust','false','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('model.name','tiny','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.path','/released/data.npz','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.samples','128','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.fill','{}','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.loader','{"_target_": null}','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.resize','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.crop','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.interpolation','bilinear','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.pixel_max','1.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.mean','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.std','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.channel_order','rgb','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.layout','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.columns','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.label_column','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.tokenizer','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.max_length','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.text_unit','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.sample_rate','16000','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.seconds','10.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.standardize','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('eval.path','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('eval.resize','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('eval.crop','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('eval.score','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('eval.output','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('eval.higher_is_better','true','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('precision','w8a8','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('overrides','[]','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('calibration.method','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('calibration.percentile','99.99','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('refine.method','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('refine.reconstruct','true','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('search.method','none','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('search.objective','speed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('search.floor_db','20.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('search.margin_db','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.method','none','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.weights','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.activations','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.scope','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.drop','0.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.weight_rate','0.002','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.scale_rate','0.003','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.clip_penalty','0.3','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.task_weight','0.002','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.augment','true','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.bfloat16','true','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.cache_mb','2048','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('export.opset','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('export.encodings','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('verify.method','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('verify.threads','1','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('gate.min_sqnr_db','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('gate.max_drop','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('gate.min_speedup','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('gate.max_size_mb','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.load','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.dispatch','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.calibrate','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.refine','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.search','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.train','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.export','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.verify','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('placement.wait_seconds','300.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('seed','0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('device','auto','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('target','onnxruntime','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('data.batch_size','8','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.steps','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.max_minutes','null','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('train.batch_size','8','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "params" VALUES('format_version','1','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('model.path','/released/model.onnx','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('model.trust','false','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('model.name','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.path','/released/data.npz','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.samples','128','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.fill','{}','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.loader','{"_target_": null}','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.resize','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.crop','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.interpolation','bilinear','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.pixel_max','1.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.mean','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.std','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.channel_order','rgb','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.layout','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.columns','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.label_column','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.tokenizer','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.max_length','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.text_unit','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.sample_rate','16000','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.seconds','10.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.standardize','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('eval.path','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('eval.resize','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('eval.crop','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('eval.score','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('eval.output','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('eval.higher_is_better','true','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('precision','w8','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('overrides','[]','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('calibration.method','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('calibration.percentile','99.99','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('refine.method','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('refine.reconstruct','true','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('search.method','none','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('search.objective','speed','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('search.floor_db','20.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('search.margin_db','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.method','none','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.weights','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.activations','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.scope','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.drop','0.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.weight_rate','0.002','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.scale_rate','0.003','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.clip_penalty','0.3','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.task_weight','0.002','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.augment','true','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.bfloat16','true','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.cache_mb','2048','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('export.opset','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('export.encodings','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('verify.method','none','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('verify.threads','1','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('gate.min_sqnr_db','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('gate.max_drop','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('gate.min_speedup','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('gate.max_size_mb','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.load','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.dispatch','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.calibrate','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.refine','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.search','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.train','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.export','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.verify','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('placement.wait_seconds','300.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('seed','0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('device','auto','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('target','onnxruntime','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('data.batch_size','8','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.steps','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.max_minutes','null','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('train.batch_size','8','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "params" VALUES('format_version','1','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('model.path','/released/model.onnx','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('model.trust','false','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('model.name','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.path','/released/data.npz','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.samples','128','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.fill','{}','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.loader','{"_target_": null}','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.resize','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.crop','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.interpolation','bilinear','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.pixel_max','1.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.mean','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.std','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.channel_order','rgb','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.layout','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.columns','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.label_column','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.tokenizer','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.max_length','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.text_unit','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.sample_rate','16000','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.seconds','10.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.standardize','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('eval.path','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('eval.resize','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('eval.crop','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('eval.score','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('eval.output','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('eval.higher_is_better','true','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('precision','w4a8','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('overrides','[]','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('calibration.method','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('calibration.percentile','99.99','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('refine.method','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('refine.reconstruct','true','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('search.method','none','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('search.objective','speed','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('search.floor_db','20.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('search.margin_db','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.method','none','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.weights','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.activations','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.scope','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.drop','0.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.weight_rate','0.002','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.scale_rate','0.003','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.clip_penalty','0.3','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.task_weight','0.002','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.augment','true','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.bfloat16','true','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.cache_mb','2048','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('export.opset','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('export.encodings','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('verify.method','none','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('verify.threads','1','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('gate.min_sqnr_db','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('gate.max_drop','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('gate.min_speedup','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('gate.max_size_mb','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.load','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.dispatch','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.calibrate','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.refine','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.search','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.train','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.export','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.verify','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('placement.wait_seconds','300.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('seed','0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('device','auto','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('target','onnxruntime','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('data.batch_size','8','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.steps','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.max_minutes','null','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('train.batch_size','8','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "params" VALUES('format_version','1','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('model.path','/released/model.onnx','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('model.trust','false','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('model.name','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.path','/released/data.npz','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.samples','128','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.fill','{}','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.loader','{"_target_": null}','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.resize','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.crop','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.interpolation','bilinear','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.pixel_max','1.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.mean','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.std','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.channel_order','rgb','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.layout','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.columns','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.label_column','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.tokenizer','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.max_length','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.text_unit','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.sample_rate','16000','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.seconds','10.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.standardize','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('eval.path','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('eval.resize','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('eval.crop','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('eval.score','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('eval.output','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('eval.higher_is_better','true','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('precision','w8a8','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('overrides','[]','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('calibration.method','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('calibration.percentile','99.99','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('refine.method','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('refine.reconstruct','true','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('search.method','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('search.objective','size','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('search.floor_db','20.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('search.margin_db','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.method','pact','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.weights','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.activations','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.scope','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.drop','0.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.weight_rate','0.002','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.scale_rate','0.003','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.clip_penalty','0.3','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.task_weight','0.002','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.augment','true','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.bfloat16','true','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.cache_mb','2048','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('export.opset','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('export.encodings','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('verify.method','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('verify.threads','1','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('gate.min_sqnr_db','30.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('gate.max_drop','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('gate.min_speedup','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('gate.max_size_mb','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.load','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.dispatch','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.calibrate','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.refine','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.search','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.train','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.export','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.verify','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('placement.wait_seconds','300.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('seed','0','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('device','auto','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('target','onnxruntime-avx2','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('data.batch_size','8','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.steps','5','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.max_minutes','null','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('train.batch_size','8','b4049f33e441486599e8280953188ab3');
INSERT INTO "params" VALUES('format_version','1','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('model.path','/released/model.onnx','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('model.trust','false','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('model.name','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.path','/released/data.npz','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.samples','128','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.fill','{}','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.loader','{"_target_": null}','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.resize','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.crop','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.interpolation','bilinear','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.pixel_max','1.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.mean','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.std','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.channel_order','rgb','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.layout','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.columns','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.label_column','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.tokenizer','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.max_length','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.text_unit','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.sample_rate','16000','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.seconds','10.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.standardize','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('eval.path','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('eval.resize','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('eval.crop','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('eval.score','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('eval.output','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('eval.higher_is_better','true','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('precision','w8a8','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('overrides','[]','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('calibration.method','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('calibration.percentile','99.99','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('refine.method','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('refine.reconstruct','true','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('search.method','none','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('search.objective','speed','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('search.floor_db','20.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('search.margin_db','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.method','none','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.weights','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.activations','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.scope','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.drop','0.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.weight_rate','0.002','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.scale_rate','0.003','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.clip_penalty','0.3','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.task_weight','0.002','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.augment','true','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.bfloat16','true','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.cache_mb','2048','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('export.opset','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('export.encodings','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('verify.method','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('verify.threads','1','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('gate.min_sqnr_db','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('gate.max_drop','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('gate.min_speedup','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('gate.max_size_mb','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.load','cpu','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.dispatch','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.calibrate','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.refine','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.search','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.train','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.export','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.verify','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('placement.wait_seconds','1.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('seed','1','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('device','auto','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('target','onnxruntime','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('data.batch_size','8','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.steps','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.max_minutes','null','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('train.batch_size','8','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "params" VALUES('format_version','1','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('model.path','/released/model.onnx','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('model.trust','false','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('model.name','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.path','/released/data.npz','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.samples','128','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.fill','{}','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.loader','{"_target_": null}','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.resize','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.crop','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.interpolation','bilinear','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.pixel_max','1.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.mean','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.std','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.channel_order','rgb','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.layout','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.columns','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.label_column','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.tokenizer','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.max_length','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.text_unit','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.sample_rate','16000','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.seconds','10.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('data.standardize','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('eval.path','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('eval.resize','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('eval.crop','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('eval.score','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('eval.output','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('eval.higher_is_better','true','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('precision','w8a8','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('overrides','[]','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('calibration.method','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('calibration.percentile','99.99','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('refine.method','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('refine.reconstruct','true','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('search.method','none','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('search.objective','speed','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('search.floor_db','20.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('search.margin_db','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.method','none','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.weights','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.activations','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.scope','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.drop','0.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.weight_rate','0.002','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.scale_rate','0.003','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.clip_penalty','0.3','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.task_weight','0.002','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.augment','true','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.bfloat16','true','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('train.cache_mb','2048','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('export.opset','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('export.encodings','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('verify.method','none','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('verify.threads','1','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('gate.min_sqnr_db','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('gate.max_drop','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('gate.min_speedup','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('gate.max_size_mb','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.load','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.dispatch','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.calibrate','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.refine','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.search','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.train','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.export','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.verify','null','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('placement.wait_seconds','300.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('seed','0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('device','auto','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "params" VALUES('target','qnn','8db40990e5fc426bbdfb934aca06e07c');
CREATE TABLE "registered_model_aliases" (
	alias VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_alias_pk PRIMARY KEY (workspace, name, alias), 
	CONSTRAINT fk_registered_model_aliases_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
INSERT INTO "registered_model_aliases" VALUES('champion',1,'tiny','default');
CREATE TABLE "registered_model_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	name VARCHAR(256) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_tag_pk PRIMARY KEY (workspace, "key", name), 
	CONSTRAINT fk_registered_model_tags_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON UPDATE CASCADE
);
CREATE TABLE "registered_models" (
	name VARCHAR(256) NOT NULL, 
	creation_time BIGINT, 
	last_updated_time BIGINT, 
	description VARCHAR(5000), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_pk PRIMARY KEY (workspace, name)
);
INSERT INTO "registered_models" VALUES('tiny',1798540328324,1798540328422,NULL,'default');
CREATE TABLE review_queue_items (
	queue_id VARCHAR(36) NOT NULL, 
	item_type VARCHAR(16) NOT NULL, 
	item_id VARCHAR(50) NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	completed_by VARCHAR(250), 
	completed_time_ms BIGINT, 
	creation_time_ms BIGINT NOT NULL, 
	last_update_time_ms BIGINT NOT NULL, 
	CONSTRAINT review_queue_items_pk PRIMARY KEY (queue_id, item_id), 
	CONSTRAINT fk_review_queue_items_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queue_label_schemas (
	queue_id VARCHAR(36) NOT NULL, 
	schema_id VARCHAR(36) NOT NULL, 
	CONSTRAINT review_queue_label_schemas_pk PRIMARY KEY (queue_id, schema_id), 
	CONSTRAINT fk_review_queue_label_schemas_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queue_users (
	queue_id VARCHAR(36) NOT NULL, 
	user_id VARCHAR(250) NOT NULL, 
	CONSTRAINT review_queue_users_pk PRIMARY KEY (queue_id, user_id), 
	CONSTRAINT fk_review_queue_users_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queues (
	queue_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	queue_type VARCHAR(16) NOT NULL, 
	created_by VARCHAR(255), 
	creation_time_ms BIGINT NOT NULL, 
	last_update_time_ms BIGINT NOT NULL, 
	name_key VARCHAR(250) NOT NULL, 
	CONSTRAINT review_queues_pk PRIMARY KEY (queue_id), 
	CONSTRAINT fk_review_queues_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT uq_review_queues_experiment_name_key UNIQUE (experiment_id, name_key)
);
CREATE TABLE "runs" (
	run_uuid VARCHAR(32) NOT NULL, 
	name VARCHAR(250), 
	source_type VARCHAR(20), 
	source_name VARCHAR(500), 
	entry_point_name VARCHAR(50), 
	user_id VARCHAR(256), 
	status VARCHAR(9), 
	start_time BIGINT, 
	end_time BIGINT, 
	source_version VARCHAR(50), 
	lifecycle_stage VARCHAR(20), 
	artifact_uri VARCHAR(200), 
	experiment_id INTEGER, deleted_time BIGINT, 
	CONSTRAINT run_pk PRIMARY KEY (run_uuid), 
	CONSTRAINT source_type CHECK (source_type IN ('NOTEBOOK', 'JOB', 'LOCAL', 'UNKNOWN', 'PROJECT')), 
	CONSTRAINT runs_lifecycle_stage CHECK (lifecycle_stage IN ('active', 'deleted')), 
	FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CHECK (status IN ('SCHEDULED', 'FAILED', 'FINISHED', 'RUNNING', 'KILLED'))
);
INSERT INTO "runs" VALUES('1fa086a1cef8465988a199b5a2a82836','tiny onnxruntime w8a8','UNKNOWN','','','user','FINISHED',1798540321620,1798540328783,'','active','file:///released/home/artifacts/1fa086a1cef8465988a199b5a2a82836/artifacts',1,NULL);
INSERT INTO "runs" VALUES('d94c630da3ec4c7691e95a634fda6d00','sweep precision','UNKNOWN','','','user','FINISHED',1798540355001,1798540371444,'','active','file:///released/home/artifacts/d94c630da3ec4c7691e95a634fda6d00/artifacts',1,NULL);
INSERT INTO "runs" VALUES('cbd3d29ae364402a8704a90012caf398','precision-w8','UNKNOWN','','','user','FINISHED',1798540358063,1798540363557,'','active','file:///released/home/artifacts/cbd3d29ae364402a8704a90012caf398/artifacts',1,NULL);
INSERT INTO "runs" VALUES('06a4e193a3804a799fa309744c43dd5b','precision-w4a8','UNKNOWN','','','user','FINISHED',1798540365196,1798540368425,'','active','file:///released/home/artifacts/06a4e193a3804a799fa309744c43dd5b/artifacts',1,NULL);
INSERT INTO "runs" VALUES('b4049f33e441486599e8280953188ab3','tmpb23rl_ee onnxruntime-avx2 w8a8 pact','UNKNOWN','','','user','FINISHED',1798540401725,1798540407060,'','active','file:///released/home/artifacts/b4049f33e441486599e8280953188ab3/artifacts',1,NULL);
INSERT INTO "runs" VALUES('62b2b9db6b6640a4bac0415f9700baa5','tmpb23rl_ee onnxruntime w8a8','UNKNOWN','','','user','FAILED',1798540474020,1798540478142,'','active','file:///released/home/artifacts/62b2b9db6b6640a4bac0415f9700baa5/artifacts',1,NULL);
INSERT INTO "runs" VALUES('8db40990e5fc426bbdfb934aca06e07c','tmpb23rl_ee qnn w8a8','UNKNOWN','','','user','RUNNING',1798540514300,NULL,'','active','file:///released/home/artifacts/8db40990e5fc426bbdfb934aca06e07c/artifacts',1,NULL);
CREATE TABLE scheduler_leases (
	lease_key VARCHAR(255) NOT NULL, 
	acquired_at BIGINT NOT NULL, 
	ttl_seconds INTEGER NOT NULL, 
	CONSTRAINT scheduler_leases_pk PRIMARY KEY (lease_key)
);
CREATE TABLE scorer_versions (
	scorer_id VARCHAR(36) NOT NULL, 
	scorer_version INTEGER NOT NULL, 
	serialized_scorer TEXT NOT NULL, 
	creation_time BIGINT, 
	CONSTRAINT scorer_version_pk PRIMARY KEY (scorer_id, scorer_version), 
	CONSTRAINT fk_scorer_versions_scorer_id FOREIGN KEY(scorer_id) REFERENCES scorers (scorer_id) ON DELETE CASCADE
);
CREATE TABLE scorers (
	experiment_id INTEGER NOT NULL, 
	scorer_name VARCHAR(256) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	CONSTRAINT scorer_pk PRIMARY KEY (scorer_id), 
	CONSTRAINT fk_scorers_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE "secrets" (
	secret_id VARCHAR(36) NOT NULL, 
	secret_name VARCHAR(255) NOT NULL, 
	encrypted_value BLOB NOT NULL, 
	wrapped_dek BLOB NOT NULL, 
	kek_version INTEGER NOT NULL, 
	masked_value VARCHAR(500) NOT NULL, 
	provider VARCHAR(64), 
	auth_config TEXT, 
	description TEXT, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT secrets_pk PRIMARY KEY (secret_id), 
	CONSTRAINT uq_secrets_workspace_secret_name UNIQUE (workspace, secret_name)
);
CREATE TABLE skill_aliases (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	alias VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	CONSTRAINT skill_aliases_pk PRIMARY KEY (workspace, organization, name, alias), 
	CONSTRAINT skill_aliases_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	CONSTRAINT skill_tags_pk PRIMARY KEY (workspace, organization, name, "key"), 
	CONSTRAINT skill_tags_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_version_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	version INTEGER NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	CONSTRAINT skill_version_tags_pk PRIMARY KEY (workspace, organization, name, version, "key"), 
	CONSTRAINT skill_version_tags_version_fkey FOREIGN KEY(workspace, organization, name, version) REFERENCES skill_versions (workspace, organization, name, version) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_versions (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	version INTEGER NOT NULL, 
	source_type VARCHAR(20), 
	source VARCHAR(2048), 
	ref VARCHAR(2048), 
	subpath VARCHAR(2048), 
	digest VARCHAR(64), 
	status VARCHAR(20) DEFAULT 'active' NOT NULL, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT skill_versions_pk PRIMARY KEY (workspace, organization, name, version), 
	CONSTRAINT skill_versions_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skills (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	description TEXT, 
	icons JSON, 
	search_text TEXT, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT skills_pk PRIMARY KEY (workspace, organization, name)
);
CREATE TABLE span_metrics (
	trace_id VARCHAR(50) NOT NULL, 
	span_id VARCHAR(50) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT, 
	CONSTRAINT span_metrics_pk PRIMARY KEY (trace_id, span_id, "key"), 
	CONSTRAINT fk_span_metrics_span FOREIGN KEY(trace_id, span_id) REFERENCES spans (trace_id, span_id) ON DELETE CASCADE
);
CREATE TABLE "spans" (
	trace_id VARCHAR(50) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	span_id VARCHAR(50) NOT NULL, 
	parent_span_id VARCHAR(50), 
	name TEXT, 
	type VARCHAR(500), 
	status VARCHAR(50) NOT NULL, 
	start_time_unix_nano BIGINT NOT NULL, 
	end_time_unix_nano BIGINT, 
	duration_ns BIGINT GENERATED ALWAYS AS (end_time_unix_nano - start_time_unix_nano) STORED, 
	content TEXT NOT NULL, 
	input_cost FLOAT, 
	output_cost FLOAT, 
	total_cost FLOAT, 
	model_name VARCHAR(500), 
	model_provider VARCHAR(500), 
	CONSTRAINT spans_pk PRIMARY KEY (trace_id, span_id), 
	CONSTRAINT fk_spans_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_spans_trace_id FOREIGN KEY(trace_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE sql_assessment_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	CONSTRAINT sql_assessment_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_span_cost_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	model_name VARCHAR(500), 
	model_provider VARCHAR(500), 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	CONSTRAINT sql_span_cost_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_trace_metric_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	trace_status VARCHAR(50), 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	p50_value FLOAT, 
	p90_value FLOAT, 
	p99_value FLOAT, 
	CONSTRAINT sql_trace_metric_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_trace_rollup_rebuild_queue (
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	rollup_family VARCHAR(50) NOT NULL, 
	CONSTRAINT sql_trace_rollup_rebuild_queue_pk PRIMARY KEY (experiment_id, rollup_day, rollup_family)
);
CREATE TABLE "tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT tag_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid)
);
INSERT INTO "tags" VALUES('version.python','3.11.7','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.torch','2.13.0+cpu','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.numpy','2.4.6','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.onnx','1.24.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.onnx-ir','1.2.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.onnxscript','0.7.2','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.onnxruntime','1.32.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.safetensors','0.8.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.pillow','13.0.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.pyarrow','26.0.1','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.scikit-learn','1.9.1','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.scipy','1.17.1','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.tokenizers','1.0.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.quantmill','0.1.0','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.hydra-core','1.3.8','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.mlflow','3.18.2','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('version.prefect','3.9.8','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('quantmill.workspace','3cbd814775134069b4c857a3b988c04c','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('mlflow.user','user','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('mlflow.runName','tiny onnxruntime w8a8','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('output_dir','/released/default','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('prefect.flow_run_id','2fdee97d-8dc0-420f-9092-df3c39298832','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('prefect.flow_run_url','http://127.0.0.1:38107/runs/flow-run/2fdee97d-8dc0-420f-9092-df3c39298832','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('mlflow.note.content','[This run in Prefect](http://127.0.0.1:38107/runs/flow-run/2fdee97d-8dc0-420f-9092-df3c39298832)','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('device','cpu','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('hash.model','0d7a2dc67de652c89ab25e313af142d3169c319317e01fa17baf3070eddd3c62','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('hash.data','8f6f41f4797f359cc97c092f642a4b4fbb7d055b53cda134a3a6f054b516d242','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.load','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.dispatch','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.observe','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.calibrate','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.refine','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.export','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.size','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.verify','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('stage.latency','computed','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('score_name','top-1','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('registry.version','tiny/1','1fa086a1cef8465988a199b5a2a82836');
INSERT INTO "tags" VALUES('quantmill.sweep','grid','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.python','3.11.7','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.torch','2.13.0+cpu','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.numpy','2.4.6','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.onnx','1.24.0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.onnx-ir','1.2.0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.onnxscript','0.7.2','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.onnxruntime','1.32.0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.safetensors','0.8.0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.pillow','13.0.0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.pyarrow','26.0.1','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.scikit-learn','1.9.1','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.scipy','1.17.1','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.tokenizers','1.0.0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.quantmill','0.1.0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.hydra-core','1.3.8','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.mlflow','3.18.2','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.prefect','3.9.8','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('quantmill.workspace','4c070cbb802b489ab2d0429022c5e75c','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('mlflow.user','user','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('mlflow.runName','sweep precision','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('arguments','''model.path=''"''"''model.onnx''"''"'''' ''data.path=''"''"''data.npz''"''"'''' precision=w8,w4a8 verify=none ''output_dir=''"''"''sweep''"''"''''','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('mlflow.parentRunId','d94c630da3ec4c7691e95a634fda6d00','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.python','3.11.7','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.torch','2.13.0+cpu','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.numpy','2.4.6','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.onnx','1.24.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.onnx-ir','1.2.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.onnxscript','0.7.2','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.onnxruntime','1.32.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.safetensors','0.8.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.pillow','13.0.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.pyarrow','26.0.1','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.scikit-learn','1.9.1','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.scipy','1.17.1','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.tokenizers','1.0.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.quantmill','0.1.0','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.hydra-core','1.3.8','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.mlflow','3.18.2','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('version.prefect','3.9.8','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('quantmill.workspace','45a3f88079c54d06ba332c4ac69b58ca','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('mlflow.user','user','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('mlflow.runName','precision-w8','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('output_dir','/released/sweep/precision-w8','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('prefect.flow_run_id','b9fd887e-3c3a-44f1-8ee6-f617617fb69f','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('prefect.flow_run_url','http://127.0.0.1:38107/runs/flow-run/b9fd887e-3c3a-44f1-8ee6-f617617fb69f','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('mlflow.note.content','[This run in Prefect](http://127.0.0.1:38107/runs/flow-run/b9fd887e-3c3a-44f1-8ee6-f617617fb69f)','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('device','cpu','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('hash.model','0d7a2dc67de652c89ab25e313af142d3169c319317e01fa17baf3070eddd3c62','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('hash.data','8f6f41f4797f359cc97c092f642a4b4fbb7d055b53cda134a3a6f054b516d242','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('stage.load','reused','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('stage.dispatch','computed','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('stage.observe','computed','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('stage.calibrate','computed','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('stage.refine','computed','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('stage.export','computed','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('stage.size','computed','cbd3d29ae364402a8704a90012caf398');
INSERT INTO "tags" VALUES('mlflow.parentRunId','d94c630da3ec4c7691e95a634fda6d00','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.python','3.11.7','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.torch','2.13.0+cpu','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.numpy','2.4.6','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.onnx','1.24.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.onnx-ir','1.2.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.onnxscript','0.7.2','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.onnxruntime','1.32.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.safetensors','0.8.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.pillow','13.0.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.pyarrow','26.0.1','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.scikit-learn','1.9.1','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.scipy','1.17.1','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.tokenizers','1.0.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.quantmill','0.1.0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.hydra-core','1.3.8','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.mlflow','3.18.2','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('version.prefect','3.9.8','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('quantmill.workspace','59a3d6e0f5cc4e5d90bfbdd5c38bb427','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('mlflow.user','user','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('mlflow.runName','precision-w4a8','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('output_dir','/released/sweep/precision-w4a8','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('prefect.flow_run_id','84ad963f-339a-4a0f-8cae-2a86e0cb0bb0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('prefect.flow_run_url','http://127.0.0.1:38107/runs/flow-run/84ad963f-339a-4a0f-8cae-2a86e0cb0bb0','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('mlflow.note.content','[This run in Prefect](http://127.0.0.1:38107/runs/flow-run/84ad963f-339a-4a0f-8cae-2a86e0cb0bb0)','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('device','cpu','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('hash.model','0d7a2dc67de652c89ab25e313af142d3169c319317e01fa17baf3070eddd3c62','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('hash.data','8f6f41f4797f359cc97c092f642a4b4fbb7d055b53cda134a3a6f054b516d242','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('stage.load','reused','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('stage.dispatch','computed','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('stage.observe','reused','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('stage.calibrate','computed','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('stage.refine','computed','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('stage.export','computed','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('stage.size','computed','06a4e193a3804a799fa309744c43dd5b');
INSERT INTO "tags" VALUES('objective','size_mb','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('best.trial','precision-w8','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('best.run_id','cbd3d29ae364402a8704a90012caf398','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('best.command','quantmill --config /released/sweep/precision-w8/config.yaml','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('trials','2','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('trials.failed','0','d94c630da3ec4c7691e95a634fda6d00');
INSERT INTO "tags" VALUES('version.python','3.11.7','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.torch','2.13.0+cpu','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.numpy','2.4.6','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.onnx','1.24.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.onnx-ir','1.2.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.onnxscript','0.7.2','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.onnxruntime','1.32.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.safetensors','0.8.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.pillow','13.0.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.pyarrow','26.0.1','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.scikit-learn','1.9.1','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.scipy','1.17.1','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.tokenizers','1.0.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.quantmill','0.1.0','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.hydra-core','1.3.8','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.mlflow','3.18.2','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.prefect','3.9.8','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('quantmill.workspace','dd2e109c3e9b4ebc868b9365e029bb20','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('mlflow.user','user','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('mlflow.runName','tmpb23rl_ee onnxruntime-avx2 w8a8 pact','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('output_dir','/released/searched','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('prefect.flow_run_id','7b1de66f-ac3b-4554-9b5d-31b5596cf353','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('prefect.flow_run_url','http://127.0.0.1:38107/runs/flow-run/7b1de66f-ac3b-4554-9b5d-31b5596cf353','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('mlflow.note.content','[This run in Prefect](http://127.0.0.1:38107/runs/flow-run/7b1de66f-ac3b-4554-9b5d-31b5596cf353)','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('device','cpu','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('hash.model','0d7a2dc67de652c89ab25e313af142d3169c319317e01fa17baf3070eddd3c62','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('hash.data','8f6f41f4797f359cc97c092f642a4b4fbb7d055b53cda134a3a6f054b516d242','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.load','reused','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.dispatch','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.observe','reused','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.calibrate','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.refine','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.search','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.train','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.export','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.size','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.verify','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('stage.latency','computed','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('score_name','top-1','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('gates','met','b4049f33e441486599e8280953188ab3');
INSERT INTO "tags" VALUES('version.python','3.11.7','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.torch','2.13.0+cpu','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.numpy','2.4.6','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.onnx','1.24.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.onnx-ir','1.2.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.onnxscript','0.7.2','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.onnxruntime','1.32.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.safetensors','0.8.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.pillow','13.0.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.pyarrow','26.0.1','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.scikit-learn','1.9.1','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.scipy','1.17.1','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.tokenizers','1.0.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.quantmill','0.1.0','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.hydra-core','1.3.8','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.mlflow','3.18.2','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.prefect','3.9.8','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('quantmill.workspace','451e01e9a0bd40608f6deb4889af92cb','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('mlflow.user','user','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('mlflow.runName','tmpb23rl_ee onnxruntime w8a8','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('output_dir','/released/out','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('prefect.flow_run_id','092abeb4-f3a8-4408-8e32-3c40bfe060d4','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('prefect.flow_run_url','http://127.0.0.1:38107/runs/flow-run/092abeb4-f3a8-4408-8e32-3c40bfe060d4','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('mlflow.note.content','[This run in Prefect](http://127.0.0.1:38107/runs/flow-run/092abeb4-f3a8-4408-8e32-3c40bfe060d4)','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('device','cpu','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('hash.model','0d7a2dc67de652c89ab25e313af142d3169c319317e01fa17baf3070eddd3c62','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('hash.data','761c2e99dc97c58e2c50887ac85e285e7e20403285f3e9ddf08ac33140d6ade3','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('error','The work pool ''cpu'' had no worker for 1 s (placement.wait_seconds). Start a worker with: prefect worker start --type process --pool cpu','62b2b9db6b6640a4bac0415f9700baa5');
INSERT INTO "tags" VALUES('version.python','3.11.7','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.torch','2.13.0+cpu','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.numpy','2.4.6','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.onnx','1.24.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.onnx-ir','1.2.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.onnxscript','0.7.2','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.onnxruntime','1.32.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.safetensors','0.8.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.pillow','13.0.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.pyarrow','26.0.1','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.scikit-learn','1.9.1','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.scipy','1.17.1','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.tokenizers','1.0.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.quantmill','0.1.0','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.hydra-core','1.3.8','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.mlflow','3.18.2','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('version.prefect','3.9.8','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('quantmill.workspace','a96b9434d05b4d13b92a2236da2d8b7a','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('mlflow.user','user','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('mlflow.runName','tmpb23rl_ee qnn w8a8','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('output_dir','/released/qnn','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('prefect.flow_run_id','2337b3d4-9fdf-4f12-a2b1-80c67b5135fe','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('prefect.flow_run_url','http://127.0.0.1:38107/runs/flow-run/2337b3d4-9fdf-4f12-a2b1-80c67b5135fe','8db40990e5fc426bbdfb934aca06e07c');
INSERT INTO "tags" VALUES('mlflow.note.content','[This run in Prefect](http://127.0.0.1:38107/runs/flow-run/2337b3d4-9fdf-4f12-a2b1-80c67b5135fe)','8db40990e5fc426bbdfb934aca06e07c');
CREATE TABLE "trace_info" (
	request_id VARCHAR(50) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	timestamp_ms BIGINT NOT NULL, 
	execution_time_ms BIGINT, 
	status VARCHAR(50) NOT NULL, 
	client_request_id VARCHAR(50), 
	request_preview VARCHAR(1000), 
	response_preview VARCHAR(1000), 
	db_payload_generation INTEGER DEFAULT '0' NOT NULL, trace_name VARCHAR(4096), session_id VARCHAR(250), input_tokens BIGINT, output_tokens BIGINT, total_tokens BIGINT, cache_read_input_tokens BIGINT, cache_creation_input_tokens BIGINT, cache_creation_input_tokens_above_1hr BIGINT, input_cost FLOAT, output_cost FLOAT, total_cost FLOAT, 
	CONSTRAINT trace_info_pk PRIMARY KEY (request_id), 
	CONSTRAINT fk_trace_info_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE trace_metrics (
	request_id VARCHAR(50) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT, 
	CONSTRAINT trace_metrics_pk PRIMARY KEY (request_id, "key"), 
	CONSTRAINT fk_trace_metrics_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE "trace_request_metadata" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	request_id VARCHAR(50) NOT NULL, 
	CONSTRAINT trace_request_metadata_pk PRIMARY KEY ("key", request_id), 
	CONSTRAINT fk_trace_request_metadata_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE "trace_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	request_id VARCHAR(50) NOT NULL, 
	CONSTRAINT trace_tag_pk PRIMARY KEY ("key", request_id), 
	CONSTRAINT fk_trace_tags_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE webhook_events (
	webhook_id VARCHAR(256) NOT NULL, 
	entity VARCHAR(50) NOT NULL, 
	action VARCHAR(50) NOT NULL, 
	CONSTRAINT webhook_event_pk PRIMARY KEY (webhook_id, entity, action), 
	FOREIGN KEY(webhook_id) REFERENCES webhooks (webhook_id) ON DELETE cascade
);
CREATE TABLE "webhooks" (
	webhook_id VARCHAR(256) NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	description VARCHAR(1000), 
	url VARCHAR(500) NOT NULL, 
	status VARCHAR(20) DEFAULT 'ACTIVE' NOT NULL, 
	secret VARCHAR(1000), 
	creation_timestamp BIGINT, 
	last_updated_timestamp BIGINT, 
	deleted_timestamp BIGINT, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT webhook_pk PRIMARY KEY (webhook_id)
);
CREATE TABLE workspaces (
	name VARCHAR(63) NOT NULL, 
	description TEXT, 
	default_artifact_root TEXT, trace_archival_location TEXT, trace_archival_retention VARCHAR(32), 
	CONSTRAINT workspaces_pk PRIMARY KEY (name)
);
INSERT INTO "workspaces" VALUES('default','Default workspace for legacy resources',NULL,NULL,NULL);
CREATE INDEX index_metrics_run_uuid ON metrics (run_uuid);
CREATE INDEX index_latest_metrics_run_uuid ON latest_metrics (run_uuid);
CREATE INDEX index_inputs_input_uuid ON inputs (input_uuid);
CREATE INDEX index_inputs_destination_type_destination_id_source_type ON inputs (destination_type, destination_id, source_type);
CREATE INDEX index_params_run_uuid ON params (run_uuid);
CREATE INDEX index_trace_tags_request_id ON trace_tags (request_id);
CREATE INDEX index_trace_request_metadata_request_id ON trace_request_metadata (request_id);
CREATE INDEX index_tags_run_uuid ON tags (run_uuid);
CREATE INDEX index_datasets_experiment_id_dataset_source_type ON datasets (experiment_id, dataset_source_type);
CREATE INDEX index_datasets_dataset_uuid ON datasets (dataset_uuid);
CREATE INDEX index_logged_model_metrics_model_id ON logged_model_metrics (model_id);
CREATE INDEX index_entity_associations_association_id ON entity_associations (association_id);
CREATE INDEX index_entity_associations_reverse_lookup ON entity_associations (destination_type, destination_id, source_type, source_id);
CREATE INDEX idx_webhook_events_entity ON webhook_events (entity);
CREATE INDEX idx_webhook_events_action ON webhook_events (action);
CREATE INDEX idx_webhook_events_entity_action ON webhook_events (entity, action);
CREATE UNIQUE INDEX index_scorers_experiment_id_scorer_name ON scorers (experiment_id, scorer_name);
CREATE INDEX index_scorer_versions_scorer_id ON scorer_versions (scorer_id);
CREATE INDEX index_evaluation_dataset_tags_dataset_id ON evaluation_dataset_tags (dataset_id);
CREATE INDEX index_evaluation_dataset_records_dataset_id ON evaluation_dataset_records (dataset_id);
CREATE INDEX index_endpoint_model_mappings_endpoint_id ON endpoint_model_mappings (endpoint_id);
CREATE INDEX index_endpoint_model_mappings_model_definition_id ON endpoint_model_mappings (model_definition_id);
CREATE INDEX index_endpoint_tags_endpoint_id ON endpoint_tags (endpoint_id);
CREATE INDEX index_trace_metrics_request_id ON trace_metrics (request_id);
CREATE UNIQUE INDEX unique_endpoint_model_linkage_mapping ON endpoint_model_mappings (endpoint_id, model_definition_id, linkage_type);
CREATE INDEX index_span_metrics_trace_id_span_id ON span_metrics (trace_id, span_id);
CREATE INDEX index_evaluation_datasets_name ON evaluation_datasets (name);
CREATE INDEX index_evaluation_datasets_created_time ON evaluation_datasets (created_time);
CREATE INDEX idx_webhooks_name ON webhooks (name);
CREATE INDEX idx_webhooks_status ON webhooks (status);
CREATE TRIGGER prevent_secrets_aad_mutation
BEFORE UPDATE ON secrets
FOR EACH ROW
WHEN OLD.secret_id != NEW.secret_id OR OLD.secret_name != NEW.secret_name
BEGIN
    SELECT RAISE(ABORT, 'secret_id and secret_name are immutable (used as AAD in encryption)');
END;
CREATE INDEX index_model_definitions_provider ON model_definitions (provider);
CREATE INDEX index_model_definitions_secret_id ON model_definitions (secret_id);
CREATE INDEX index_jobs_name_status_creation_time ON jobs (job_name, workspace, status, creation_time);
CREATE INDEX idx_experiments_workspace ON experiments (workspace);
CREATE INDEX idx_registered_models_workspace ON registered_models (workspace);
CREATE INDEX idx_experiments_workspace_creation_time ON experiments (workspace, creation_time);
CREATE INDEX idx_evaluation_datasets_workspace ON evaluation_datasets (workspace);
CREATE INDEX idx_webhooks_workspace ON webhooks (workspace);
CREATE INDEX idx_secrets_workspace ON secrets (workspace);
CREATE INDEX idx_endpoints_workspace ON endpoints (workspace);
CREATE INDEX idx_model_definitions_workspace ON model_definitions (workspace);
CREATE INDEX idx_budget_policies_workspace ON budget_policies (workspace);
CREATE INDEX index_issues_experiment_id ON issues (experiment_id);
CREATE INDEX index_issues_source_run_id ON issues (source_run_id);
CREATE INDEX index_issues_status ON issues (status);
CREATE INDEX index_metrics_run_uuid_key_step ON metrics (run_uuid, "key", step);
CREATE INDEX idx_guardrails_workspace ON guardrails (workspace);
CREATE INDEX idx_guardrails_scorer ON guardrails (scorer_id, scorer_version);
CREATE INDEX idx_guardrail_configs_endpoint_id ON guardrail_configs (endpoint_id);
CREATE INDEX idx_guardrail_configs_guardrail_id ON guardrail_configs (guardrail_id);
CREATE INDEX idx_model_version_tags_workspace_name_version ON model_version_tags (workspace, name, version);
CREATE INDEX idx_registered_model_tags_workspace_name ON registered_model_tags (workspace, name);
CREATE INDEX index_label_schemas_experiment_id ON label_schemas (experiment_id);
CREATE INDEX index_review_queues_experiment_id ON review_queues (experiment_id);
CREATE INDEX index_review_queue_users_user_id ON review_queue_users (user_id);
CREATE INDEX index_review_queue_items_queue_id_status ON review_queue_items (queue_id, status);
CREATE INDEX index_review_queue_items_item_id ON review_queue_items (item_id);
CREATE INDEX index_review_queue_label_schemas_schema_id ON review_queue_label_schemas (schema_id);
CREATE INDEX idx_mcp_server_versions_latest ON mcp_server_versions (workspace, name, status, version_major DESC, version_minor DESC, version_patch DESC);
CREATE INDEX ix_mcp_access_endpoints_server_name ON mcp_access_endpoints (workspace, server_name);
CREATE INDEX ix_mcp_access_endpoints_version ON mcp_access_endpoints (workspace, server_name, server_version);
CREATE INDEX ix_mcp_access_endpoints_alias ON mcp_access_endpoints (workspace, server_name, server_alias);
CREATE INDEX idx_budget_policies_target_value ON budget_policies (target_value);
CREATE INDEX index_trace_info_experiment_id_timestamp_ms ON trace_info (experiment_id, timestamp_ms);
CREATE INDEX index_trace_info_timestamp_ms_request_id ON trace_info (timestamp_ms, request_id);
CREATE INDEX index_assessments_run_id_created_timestamp ON assessments (run_id, created_timestamp);
CREATE INDEX index_assessments_assessment_type ON assessments (assessment_type);
CREATE INDEX index_assessments_trace_id_created_timestamp ON assessments (trace_id, created_timestamp);
CREATE INDEX index_assessments_last_updated_timestamp ON assessments (last_updated_timestamp);
CREATE INDEX index_spans_experiment_id_duration ON spans (experiment_id, duration_ns);
CREATE INDEX index_spans_experiment_id_status_type ON spans (experiment_id, status, type);
CREATE INDEX index_spans_experiment_id_start_time ON spans (experiment_id, start_time_unix_nano);
CREATE INDEX index_spans_experiment_id_type_status ON spans (experiment_id, type, status);
CREATE INDEX index_trace_info_experiment_id_session_id ON trace_info (experiment_id, session_id);
CREATE INDEX idx_trace_rollups_lookup ON sql_trace_metric_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set, trace_status);
CREATE INDEX idx_span_cost_rollups_lookup ON sql_span_cost_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set, model_name, model_provider);
CREATE INDEX idx_assessment_rollups_lookup ON sql_assessment_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set);
CREATE INDEX idx_spans_cost_trace_time_cover ON spans (trace_id, start_time_unix_nano);
CREATE INDEX idx_spans_cost_exp_time_cover ON spans (experiment_id, start_time_unix_nano);
CREATE INDEX idx_assessments_exp_trace_ts ON assessments (experiment_id, trace_timestamp_ms);
CREATE INDEX idx_assessments_exp_trace_ts_name ON assessments (experiment_id, trace_timestamp_ms, name);
CREATE INDEX idx_assessments_exp_name_valid ON assessments (experiment_id, name, valid);
CREATE INDEX index_job_locks_job_id ON job_locks (job_id);
CREATE INDEX index_jobs_status_lease_expires_at ON jobs (status, lease_expires_at);
CREATE INDEX ix_skill_versions_latest_lookup ON skill_versions (workspace, organization, name, status, version);
CREATE INDEX ix_skill_versions_digest ON skill_versions (workspace, organization, name, digest);
CREATE INDEX index_issues_experiment_last_seen ON issues (experiment_id, last_seen_timestamp);
CREATE INDEX index_issues_experiment_updated ON issues (experiment_id, last_updated_timestamp);
CREATE INDEX index_issue_categories_hash ON issue_categories (category_hash);
COMMIT;