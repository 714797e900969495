AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  Brakes on an AI agent that work with spend-watchdog gone: limits on what it can launch and where,
  and a budget that cuts it off.

Parameters:
  AgentUsers:
    Type: CommaDelimitedList
    Default: ""
    Description: The names of the agent's IAM users.
  AgentRoles:
    Type: CommaDelimitedList
    Default: ""
    Description: The names of the agent's IAM roles, and of any role that it can assume or give to a stack.
  InstanceTypes:
    Type: CommaDelimitedList
    Default: t3.*,t4g.*
    Description: The instance types that it may launch. * is a wildcard.
  Regions:
    Type: CommaDelimitedList
    Description: The regions that it may use.
  ExemptingTags:
    Type: CommaDelimitedList
    Default: keep
    Description: The keys of every except_tags in the watchdog's config. The agent can neither set nor remove them.
  OwnerTag:
    Type: String
    Default: ""
    Description: >-
      If given, the agent must launch its instances with an "owner" tag of this value, and can change
      that tag on nothing. Use it when the watchdog selects by that tag.
  MonthlyBudget:
    Type: Number
    MinValue: 1
    Description: US dollars a month, for the whole account and before credits.
  DenyAt:
    Type: Number
    Default: 100
    MinValue: 1
    Description: The percentage of the budget at which the agent is denied everything.
  Email:
    Type: String
    AllowedPattern: "[^@\\s]+@[^@\\s]+"
    Description: Who is told at 50, 75 and 90%, and of the denial.

Rules:
  SomeAgent:
    Assertions:
      - Assert: !Or
          - !Not [{Fn::EachMemberEquals: [!Ref AgentUsers, ""]}]
          - !Not [{Fn::EachMemberEquals: [!Ref AgentRoles, ""]}]
        AssertDescription: Give AgentUsers or AgentRoles.

Conditions:
  HasUsers: !Not [!Equals [!Join ["", !Ref AgentUsers], ""]]
  HasRoles: !Not [!Equals [!Join ["", !Ref AgentRoles], ""]]
  ByTag: !Not [!Equals [!Ref OwnerTag, ""]]

Resources:
  Limits:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Limits on an AI agent. It grants nothing
      Users: !If [HasUsers, !Ref AgentUsers, !Ref AWS::NoValue]
      Roles: !If [HasRoles, !Ref AgentRoles, !Ref AWS::NoValue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OtherInstanceTypes
            Effect: Deny
            Action: [ec2:RunInstances, ec2:StartInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:*:*:instance/*
            Condition:
              StringNotLike: {ec2:InstanceType: !Ref InstanceTypes}
          # These launch as AWS's own roles, which the statement above does not bind.
          - Sid: LaunchingByProxy
            Effect: Deny
            Action:
              - autoscaling:CreateAutoScalingGroup
              - autoscaling:ResumeProcesses
              - autoscaling:UpdateAutoScalingGroup
              - ec2:CreateFleet
              - ec2:ModifyFleet
              - ec2:ModifySpotFleetRequest
              - ec2:RequestSpotFleet
              - ec2:RequestSpotInstances
            Resource: "*"
          # Global services answer from one region, which may not be on the list.
          - Sid: OtherRegions
            Effect: Deny
            NotAction: ["budgets:*", "ce:*", "cloudfront:*", "iam:*", "pricing:*", "route53:*", "sts:*"]
            Resource: "*"
            Condition:
              StringNotEquals: {aws:RequestedRegion: !Ref Regions}
              # A call to a cross-region Bedrock profile is checked again for the model in each region that may
              # serve it. Only those checks carry this key.
              "Null": {bedrock:InferenceProfileArn: "true"}
          # Tags given at launch need ec2:CreateTags as well.
          - Sid: ExemptingTags
            Effect: Deny
            Action: [autoscaling:CreateOrUpdateTags, ec2:CreateTags, ec2:DeleteTags]
            Resource: "*"
            Condition:
              ForAnyValue:StringEqualsIgnoreCase: {aws:TagKeys: !Ref ExemptingTags}
          - Sid: RemovingAllTags
            Effect: Deny
            Action: ec2:DeleteTags
            Resource: "*"
            Condition:
              "Null": {aws:TagKeys: "true"}
          - !If
            - ByTag
            - Sid: LaunchingUnowned
              Effect: Deny
              Action: ec2:RunInstances
              Resource: !Sub arn:${AWS::Partition}:ec2:*:*:instance/*
              Condition:
                StringNotEquals: {aws:RequestTag/owner: !Ref OwnerTag}
            - !Ref AWS::NoValue
          - !If
            - ByTag
            - Sid: ChangingOwners
              Effect: Deny
              Action: [ec2:CreateTags, ec2:DeleteTags]
              Resource: "*"
              Condition:
                ForAnyValue:StringEqualsIgnoreCase: {aws:TagKeys: [owner]}
                "Null": {ec2:CreateAction: "true"}
            - !Ref AWS::NoValue
          - Sid: ReleasingTheBrakes
            Effect: Deny
            Action:
              - budgets:DeleteBudgetAction
              - budgets:ExecuteBudgetAction
              - budgets:ModifyBudget
              - budgets:UpdateBudgetAction
              - iam:CreatePolicyVersion
              - iam:DetachRolePolicy
              - iam:DetachUserPolicy
              - iam:SetDefaultPolicyVersion
            Resource: "*"
          - Sid: RemovingThisStack
            Effect: Deny
            Action:
              - cloudformation:CreateChangeSet
              - cloudformation:DeleteStack
              - cloudformation:UpdateStack
            Resource: !Ref AWS::StackId

  # Not the policy that the watchdog attaches, or its resume would lift the budget's denial too.
  OverBudget:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Attached to the agent by the budget
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Action: "*"
            Resource: "*"

  Budget:
    Type: AWS::Budgets::Budget
    Properties:
      Budget:
        BudgetType: COST
        TimeUnit: MONTHLY
        BudgetLimit: {Amount: !Ref MonthlyBudget, Unit: USD}
        CostTypes: {IncludeCredit: false, IncludeRefund: false}
      NotificationsWithSubscribers:
        - Notification:
            {NotificationType: ACTUAL, ComparisonOperator: GREATER_THAN, ThresholdType: PERCENTAGE, Threshold: 50}
          Subscribers: [{SubscriptionType: EMAIL, Address: !Ref Email}]
        - Notification:
            {NotificationType: ACTUAL, ComparisonOperator: GREATER_THAN, ThresholdType: PERCENTAGE, Threshold: 75}
          Subscribers: [{SubscriptionType: EMAIL, Address: !Ref Email}]
        - Notification:
            {NotificationType: ACTUAL, ComparisonOperator: GREATER_THAN, ThresholdType: PERCENTAGE, Threshold: 90}
          Subscribers: [{SubscriptionType: EMAIL, Address: !Ref Email}]

  BudgetRole:
    Type: AWS::IAM::Role
    Properties:
      Description: Lets AWS Budgets attach one deny policy
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: sts:AssumeRole
            Principal: {Service: budgets.amazonaws.com}
            Condition:
              StringEquals: {aws:SourceAccount: !Ref AWS::AccountId}
      Policies:
        - PolicyName: deny-over-budget
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [iam:AttachRolePolicy, iam:AttachUserPolicy, iam:DetachRolePolicy, iam:DetachUserPolicy]
                Resource:
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:user/*
                Condition:
                  ArnEquals: {iam:PolicyARN: !Ref OverBudget}

  Denial:
    Type: AWS::Budgets::BudgetsAction
    Properties:
      BudgetName: !Ref Budget
      ActionType: APPLY_IAM_POLICY
      ActionThreshold: {Type: PERCENTAGE, Value: !Ref DenyAt}
      NotificationType: ACTUAL
      ApprovalModel: AUTOMATIC
      ExecutionRoleArn: !GetAtt BudgetRole.Arn
      Definition:
        IamActionDefinition:
          PolicyArn: !Ref OverBudget
          Users: !If [HasUsers, !Ref AgentUsers, !Ref AWS::NoValue]
          Roles: !If [HasRoles, !Ref AgentRoles, !Ref AWS::NoValue]
      Subscribers: [{Type: EMAIL, Address: !Ref Email}]
